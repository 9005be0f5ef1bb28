"""The words and commands that bring a user to a torch that can use their cards."""

from __future__ import annotations

from dataclasses import replace

from ..._compat.builds import Build, published, releases, table_date
from ..._compat.install import Situation, choose_build, pip_calls
from ..._compat.toolkits import Release, minimum_driver
from ..commands import Shell


def install_steps(situation: Situation, shell: Shell) -> list[str]:
    """Commands where a published build fits; otherwise what stands in the way, and the commands for after that."""
    if build := choose_build(situation):
        return _commands(build, situation, shell)
    updated = replace(situation, driver=None)
    if build := choose_build(updated):
        return [f"{update_driver(build.cuda, shell)} Then:", *_commands(build, updated, shell)]
    cards = ", ".join(f"sm_{arch}" for arch in sorted(set(situation.archs)))
    for python in _pythons_nearest_first(situation.python):
        if choose_build(replace(updated, python=python)):
            return [
                f"No build of torch for Python {situation.python} runs on {cards}. Make an environment with "
                f"Python {python}, and run `gpuguard doctor` there."
            ]
    for arch in sorted(set(situation.archs), reverse=True):
        if choose_build(replace(updated, archs=(arch,))):
            steps = install_steps(replace(situation, archs=(arch,)), shell)
            return [f"No one build of torch runs on all of {cards}. For sm_{arch}:", *steps]
    return [
        f"Which build runs on {cards} under {situation.platform} is unknown to gpuguard's table of {table_date()}. "
        "See https://pytorch.org/get-started/locally/, or build torch from source."
    ]


def update_driver(cuda: Release, shell: Shell) -> str:
    version = minimum_driver(cuda, windows=shell.is_windows)
    return f"Update the NVIDIA driver to {f'{version} or later' if version else f'one for CUDA {cuda.major}'}."


def _pythons_nearest_first(python: Release) -> list[Release]:
    supported = range(10, releases()[-1].python[-1].minor + 1)
    return [Release(3, minor) for minor in sorted(supported, key=lambda minor: abs(minor - python.minor))]


def _commands(build: Build, situation: Situation, shell: Shell) -> list[str]:
    steps = [shell.pip(*call) for call in pip_calls(build, situation)]
    if "torchaudio" in situation.companions and not build.has_torchaudio:
        steps.append(f"No torchaudio is known for {build.variant}; the installed one may not load.")
    newest = published(situation.platform)[-1].release.torch
    if situation.torch and Release.parse(situation.torch) > Release.parse(newest):
        steps.append(
            f"Whether a build of torch {Release.parse(situation.torch)} fits is unknown: the table ends at {newest}."
        )
    return steps
