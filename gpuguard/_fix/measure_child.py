"""The fresh process, without the guard, that shows what works. It answers in marked lines of JSON."""

import importlib
import json
import os
import sys
import traceback

import _gpuguard_hook

MARK = "gpuguard-answer:"
TORCHS_FEATURES = ("eager", "sdpa", "torch.compile")


def _answer(value: object) -> None:
    os.write(1, f"\n{MARK}{json.dumps(value)}\n".encode())  # a library may have replaced sys.stdout


def survey(*also: str) -> None:
    """The doctor's findings, and what there is to try: each trial's package, and its feature if it is a probe."""
    _gpuguard_hook.start_side_stack()
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    from gpuguard._core import policy
    from gpuguard._core.fixes import Install, package_changes
    from gpuguard._core.record import as_json
    from gpuguard._core.render import render
    from gpuguard._doctor.predictions import ROWS, find_faults, predict_outcomes, read_machine_and_packages
    from gpuguard._machine.dependents import torch_dependents
    from gpuguard._machine.toolkits import FROM_CONDA_FORGE

    machine = read_machine_and_packages()
    findings, faults, trials = find_faults(machine), [], {}
    for finding in findings:
        diagnosis = finding.diagnosis
        changes = package_changes(diagnosis.fix) if diagnosis.severity != "info" else ()
        asked = (each for step in changes if isinstance(step, Install) for each in step.requirements)
        faults.append(
            {
                "diagnosis": as_json(diagnosis),
                "text": render(diagnosis),
                "outcomes": dict(finding.outcomes),
                "is_fixable": bool(changes),
                "installs": [canonicalize_name(Requirement(each).name) for each in asked],
            }
        )
    if machine.torch:
        trials["torch"] = ["torch", ""]
        device = "cuda" if machine.gpus and not machine.torch.other_gpu else "cpu"
        for feature, prediction in predict_outcomes(machine, findings, policy.settings).items():
            integration, doctor = ROWS[feature]
            package = "torch" if feature in TORCHS_FEATURES else canonicalize_name(feature)
            for probe in doctor.probes if prediction.outcome != "absent" else ():
                trials[f"{integration.package}.probes:{probe}:{device}"] = [package, feature]
        for name in {"nvidia-cuda-nvcc", FROM_CONDA_FORGE}.intersection(also):
            trials[f"gpuguard._integrations.extensions.probes:nvcc_build:{device}"] = [name, "nvcc"]
        for name, dependent in torch_dependents(also).items():
            trials |= {module: [name, ""] for module in dependent.modules}
    _answer({"faults": faults, "trials": trials})


def attempt(hidden: str, *trials: str) -> None:
    """Each trial is a module, or `module:probe:device`. The first failure ends it, since it may spoil the process."""
    _gpuguard_hook.start_side_stack()
    sys.modules.update(dict.fromkeys(hidden.split()))  # type: ignore[arg-type]
    for trial in trials:
        module, *probe = trial.split(":")
        try:
            importlib.import_module("torch")
            imported = importlib.import_module(module)
            if probe:
                getattr(imported, probe[0])(probe[1])
        except (Exception, SystemExit) as error:
            lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
            _answer(" ".join(line.strip() for line in lines[:2])[:300])
            break
        _answer("")
    os._exit(0)  # a library may have left a thread running
