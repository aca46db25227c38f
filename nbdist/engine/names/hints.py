"""What to add to an error that comes of something which only the notebook has."""

from __future__ import annotations

import pickle
import re

from nbdist.engine.names.namespace import RankNames
from nbdist.values import kinds

# pickle says only in words which attribute of which module it did not find.
_NO_CLASS = re.compile(
    r"Can't (?:get attribute|resolve path) '(\w+)[\w.]*' on (<module )?('?__main__|<.*DummyMod)"
)


def hint_for(error: BaseException, names: RankNames) -> str:
    if isinstance(error, NameError):
        return names.why_missing(error.name or "")
    is_lookup = type(error) is AttributeError or isinstance(error, pickle.UnpicklingError)
    if is_lookup and (found := _NO_CLASS.match(str(error))):
        return f"if the notebook defines `{found[1]}`, send it with --push {found[1]}"
    if type(error) is AttributeError and str(error.name).startswith("progress_"):
        return "each process has its own pandas, so call tqdm.pandas() in a %%prun cell too"
    if kinds.is_a(error, "omegaconf.errors", "UnsupportedInterpolationType"):
        return "each process has its own resolvers, so register this one in a %%prun cell too"
    return ""
