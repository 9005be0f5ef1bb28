"""The planner cures what it can, keeps what works, and says beforehand what it cannot keep."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuguard._compat.builds import published
from gpuguard._compat.companions import wheel_for
from gpuguard._compat.install import Extension, Request
from gpuguard._compat.planner import Planner, best_plan
from gpuguard._compat.stack_rules import Gravity
from gpuguard._compat.toolkits import Release, cuda_of
from tests.device.test_install import constraints, pin, steps

COMPANIONS = ("torchvision", "torchaudio", "xformers", "bitsandbytes")


def having(torch, arch, **more):
    return constraints(torch, arch, torch_cuda=cuda_of(torch), **more)


def curing(now, *names, outdated=False):
    return Request(now, faulty=frozenset(names), outdated=frozenset(names if outdated else ()))


def wheels(plan):
    return list(map(str, plan.wheels))


def engine(name, torch, *, loads):
    """The facts of an application that is compiled against one torch, as vLLM is."""
    needs = pin(name, f"torch=={torch}")
    return {"pins": (needs,), "extensions": {name: Extension(Release.parse(torch), 12, needs, "" if loads else "why")}}


def test_working_audio_is_not_given_up_for_a_fault_that_the_guard_repairs():
    companions = {"torchaudio": "2.6.0", "xformers": "0.0.29.post3"}
    now = having("2.6.0+cu124", 120, companions=companions, pins=(pin("xformers", "torch==2.6.0"),))
    plan = best_plan(Request(now, needs_torch=True))
    assert wheels(plan) == ["torch 2.7.1+cu128", "torchaudio 2.7.1+cu128", "xformers 0.0.31.post1"]
    assert (plan.losses, {each.gravity for each in plan.mismatches}) == ({}, {Gravity.REPAIRED})

    companions = {"torchaudio": "2.7.1", "xformers": "0.0.31.post1"}
    planner = Planner(curing(having("2.7.1+cu128", 120, companions=companions), "xformers", outdated=True))
    (kept,) = planner.plans()
    assert kept.wheels == ()
    assert re.match(
        r"torch 2\.9\.1\+cu128 would cure xformers.* lacks `info`", planner.price_of_a_cure(kept)["xformers"]
    )


@pytest.mark.parametrize("has_ffmpeg", [True, False])
def test_where_audio_must_lose_its_old_functions_the_plan_says_so(has_ffmpeg):
    now = having("2.6.0+cu124", 120, companions={"torchaudio": "2.6.0"}, has_ffmpeg=has_ffmpeg)
    plan = next(
        Planner(Request(now, needs_torch=True), lambda wheel: wheel.version not in ("2.7.0", "2.7.1", "2.8.0")).plans()
    )
    assert wheels(plan) == ["torch 2.9.1+cu128", "torchaudio 2.9.1+cu128", "torchcodec 0.9.1"]
    assert "lacks `info`" in plan.losses["torchaudio"]
    assert ("FFmpeg" in plan.losses["torchaudio"], "torchcodec" in plan.remaining) == (not has_ffmpeg,) * 2


def test_a_plan_for_torchaudio_alone_brings_torchcodec():
    plan = best_plan(curing(having("2.16.0+cu132", 89, companions={"torchaudio": "2.6.0"}), "torchaudio"))
    assert [wheel.name for wheel in plan.wheels] == ["torchaudio", "torchcodec"]


@pytest.mark.parametrize(("libraries", "changes"), [(("12.4", "12.6"), True), (("12.6", "12.8"), False), (None, True)])
def test_bitsandbytes_is_judged_by_the_libraries_that_it_has(libraries, changes):
    cudas = {"bitsandbytes": tuple(map(Release.parse, libraries))} if libraries else {}
    text = steps("2.6.0+cu124", 120, companions={"bitsandbytes": "0.45.2"}, companion_cudas=cudas)
    assert ("bitsandbytes==" in text) == changes


def test_two_small_wheels_go_before_an_older_torch():
    request = curing(having("2.16.0+cu132", 89, companions={"xformers": "0.0.29.post3"}), "xformers")
    plan = next(Planner(request, lambda wheel: wheel.is_plain).plans())
    assert wheels(plan) == ["xformers 0.0.35", "nvidia-cuda-runtime-cu12 12.8.90"]


def test_a_working_engine_keeps_its_torch_whatever_xformers_would_gain():
    now = having("2.8.0+cu128", 120, companions={"xformers": "0.0.32.post1"}, **engine("vllm", "2.8.0", loads=True))
    planner = Planner(curing(now, "xformers", outdated=True))
    (plan,) = planner.plans()
    assert plan.wheels == ()
    price = planner.price_of_a_cure(plan)["xformers"]
    assert "vllm is compiled for another torch" in price
    assert "vllm requires torch==2.8.0" in price  # one warning for a package does not displace another


@pytest.mark.parametrize("torch", ["2.6.0+cu124", "2.9.1+cu128", "2.16.0+cu132"])
def test_torch_goes_to_where_an_engine_needs_it(torch):
    vision = {"torchvision": wheel_for("torchvision", torch, "linux").version}
    plan = best_plan(curing(having(torch, 89, companions=vision, **engine("vllm", "2.8.0", loads=False)), "vllm"))
    assert (wheels(plan), plan.losses, plan.remaining) == (["torch 2.8.0+cu128", "torchvision 0.23.0+cu128"], {}, {})


def test_one_engine_is_not_cured_at_the_cost_of_another():
    broken, working = engine("vllm", "2.8.0", loads=False), engine("sglang", "2.9.1", loads=True)
    both = {"pins": broken["pins"] + working["pins"], "extensions": broken["extensions"] | working["extensions"]}
    assert best_plan(curing(having("2.9.1+cu128", 89, **both), "vllm")).wheels == ()


@pytest.mark.parametrize(
    ("now", "first"),
    [
        (having("2.99.0+cu134", 120, driver=(12, 8), companions={"torchvision": "0.114.0"}), r"2\.99\.0\+cu12\d"),
        (having("2.16.1+cpu", 89, companions={"torchvision": "0.31.1"}), r"2\.16\.1\+cu132"),
        (having("2.12.0+cu130", 89, driver=(12, 9)), r"2\.12\.\d\+cu129"),
    ],
    ids=["a later series", "a later patch", "cu129"],
)
def test_the_installed_release_is_tried_in_another_variant_first(now, first):
    plan = best_plan(Request(now, needs_torch=True))
    assert re.fullmatch(first, str(plan.build))
    assert [wheel.name for wheel in plan.wheels] == ["torch", *now.companions]


def test_a_guess_and_a_way_back_are_called_so():
    request = Request(having("2.99.0+cu134", 120, driver=(12, 8)), needs_torch=True)
    planner = Planner(request, lambda wheel: wheel.version == "2.8.0")
    plan = next(planner.plans())
    back, guess = plan.warnings
    assert (back, "the table ends" in guess) == ("torch goes back from 2.99.0+cu134 to 2.8.0+cu128.", True)
    assert any(re.match(r"torch 2\.99\.0\+cu12.*: No index offers it", line) for line in planner.passed_over(plan))


def test_a_jetson_is_sent_to_jetpack_and_not_to_a_driver():
    text = steps("2.8.0+cpu", 87, driver=(12, 6), platform="linux-aarch64")
    assert "JetPack" in text
    assert "Update" not in text


def test_each_nearer_build_has_its_reason():
    now = having("2.6.0+cu124", 120, companions={"xformers": "0.0.29.post3"}, pins=(pin("app", "torch!=2.8.0"),))
    planner = Planner(Request(now, needs_torch=True))
    plan = next(planner.plans())
    reasons = "\n".join(planner.passed_over(plan))
    assert str(plan.build) == "2.9.1+cu128"
    for line in (r"2\.6\.0\+cu124.*no code for the card", r"2\.7\.1\+cu128: xformers .* fa3", r"2\.8\.0.*app requires"):
        assert re.search(line, reasons), reasons


@settings(max_examples=60)
@given(
    build=st.sampled_from(published("linux")),
    other=st.sampled_from(published("linux")),
    arch=st.sampled_from([61, 75, 86, 90, 120]),
    names=st.sets(st.sampled_from(COMPANIONS), min_size=1),
    is_outdated=st.booleans(),
    has_extension=st.booleans(),
    absent=st.sets(st.sampled_from(COMPANIONS)),
)
def test_a_torch_that_runs_never_goes_at_a_loss(build, other, arch, names, is_outdated, has_extension, absent):
    faulty = min(names)
    found = {name: wheel_for(name, str(other if name == faulty else build), "linux") for name in names}
    installed = {name: wheel.version if wheel else "0.1" for name, wheel in found.items()}
    now = having(str(build), arch, companions=installed, python=build.release.python[0])
    now = replace(now, extensions={"flash-attn": Extension()} if has_extension else {})
    for plan in Planner(curing(now, faulty, outdated=is_outdated), lambda wheel: wheel.name not in absent).plans():
        assert not (plan.build and plan.losses)
        assert not (plan.build and has_extension and Release.parse(str(plan.build)) != Release.parse(str(build)))
        assert not (plan.build and faulty in plan.remaining)
        assert len({wheel.name for wheel in plan.wheels}) == len(plan.wheels)
        assert not absent & {wheel.name for wheel in plan.wheels}
