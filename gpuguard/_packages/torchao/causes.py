"""A torchao that breaks the libraries which import it."""

import re

from gpuguard._core.fixes import Install, Note, Uninstall
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.catalogue.advice import install_for_torch, is_misfit, replace_misfit
from gpuguard._diagnosis.catalogue.entries import Cause, ErrorPattern, Evidence, Weight
from gpuguard._diagnosis.catalogue.places import LOADER_FAILED
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

TITLE = "torchao"

_LOWER_BOUND = re.compile(r"only versions above (\d\.\d{1,2}\.\d)|torchao(?: is| ?>=?) ?(\d\.\d{1,2}\.\d)")


def _torchao_clues(text: str) -> Evidence:
    found = _LOWER_BOUND.search(text)
    if found:
        return {"package": "torchao", "wanted": found[1] or found[2]}
    is_too_new = re.match(r"name '?logger|no module named '?torchao\.|cannot import name .{1,80} from '?torchao", text)
    return {"package": "torchao", **({"expected_by": "another library"} if is_too_new else {})}


def _needs_another_torch(here: MachineInfo, evidence: Evidence) -> bool | None:
    return True if is_misfit(here, "torchao") else None


def _match_torchao(evidence: Evidence, shell: Shell) -> Advice:
    remove: Advice = [Note("If the job does not quantize with torchao, remove it:"), Uninstall(("torchao",))]
    if re.fullmatch(r"[\d.]+", wanted := evidence.get("wanted", "")):
        return [Note("Install a torchao that the library accepts:"), Install((f"torchao>={wanted}",)), *remove]
    if "expected_by" in evidence:
        older = Note("Otherwise go back to a torchao from before 0.16 moved its modules, or upgrade what imports it:")
        return [*remove, older, Install(("torchao<0.16",))]
    return [*install_for_torch("torchao", evidence, shell), *remove]


CAUSES = (
    Cause(
        "torchao-version-mismatch",
        "The installed torchao does not fit torch, peft, diffusers or transformers.",
        "Those libraries import torchao whenever it is installed, so it breaks jobs that never use it. Each torchao "
        "needs a recent torch, and moves modules that older libraries expect.",
        '`python -c "import torchao"` fails, or the job runs without torchao',
        tailored_fix=_match_torchao,
        confirm=_needs_another_torch,
        exact_fix=replace_misfit,
        clues=_torchao_clues,
        raised_as=("AttributeError", "NameError", "TypeError", "ValueError"),
    ),
)
_IMPORTING_TORCHAO = ("torchao/{PATH}.py in <module>",)
_NOT_ITS_FAULT = (*LOADER_FAILED, "active drivers", *messages.NO_C_COMPILER, "NVIDIA driver", "not compiled with CUDA")

PATTERNS = (
    ErrorPattern(
        "torchao-version-mismatch",
        "Found an incompatible version of torchao",
        "The minimum required version of torchao is",
        "requires torchao{| | version }>",
        "No module named 'torchao.{module}",
        "cannot import name '{name}' from 'torchao",
        "module 'torchao{PATH}' has no attribute",
    ),
    ErrorPattern(
        "torchao-version-mismatch",
        "module 'torch{PATH}' has no attribute '{name}",
        "cannot import name '{name}' from 'torch{'|.}",
        "No module named 'torch.{module}",
        "{TypeError|AttributeError|ValueError|RuntimeError}: ",
        raised_in=_IMPORTING_TORCHAO,
        unless=_NOT_ITS_FAULT,
    ),
    ErrorPattern(
        "torchao-version-mismatch",
        "{TypeError|AttributeError|ValueError|RuntimeError|ImportError}: ",
        near=("torchao/{__init__|init}.py",),
        unless=_NOT_ITS_FAULT,
        explained_by="triton-version-mismatch triton-install-conflict extension-abi-mismatch cache-unusable",
        needs_facts=True,
    ),
    # With no frames to go by: the names that torchao is the first to ask of an older torch.
    ErrorPattern(
        "torchao-version-mismatch",
        "module 'torch' has no attribute 'int1'",
        "module 'torch.utils._pytree' has no attribute 'register_constant'",
        "cannot import name 'ScalingType' from 'torch.nn.functional'",
        needs_facts=True,
    ),
    ErrorPattern("torchao-version-mismatch", "name 'logger' is not defined", raised_in=("torchao_quantizer.py",)),
    ErrorPattern(
        "torchao-version-mismatch",
        "name 'logger' is not defined",
        near=("Failed to import diffusers", "torchao_quantizer", "Unable to import torchao"),
        needs_facts=True,
    ),
    ErrorPattern(
        "torchao-version-mismatch",
        "Skipping import of cpp extensions due to incompatible torch version",
        "Unable to import torchao Tensor objects",
        weight=Weight.NOTICE,
    ),
)
