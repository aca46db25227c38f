def test_loguru_logs_from_the_ranks_whether_or_not_it_can_be_sent(notebook):
    notebook.run("from loguru import logger")
    log = "%%prun\nlogger.info('from {}', rank)"
    assert "from 1" in notebook.run(log).stderr
    notebook.run("import sys\nlogger.remove(); logger.add(sys.stdout, format='! {message}')")
    assert "! from 1" in notebook.run(log).stdout
    notebook.run("logger.add('loguru.log')")
    first, second = notebook.run(log).text, notebook.run(log).text
    assert "from 1" in first and "`loguru.logger` cannot be sent" in first
    assert "from 1" in second and "cannot be sent" not in second
