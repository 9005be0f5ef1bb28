"""What the doctor learns from the libraries themselves, and the one plan with which it answers."""

import json
import re
import struct

import pytest

from tests.companions.sites import ABSENT_FROM_TORCH, build, install, needs_linux, small_torch, write
from tests.fix import wheels
from tests.fix.support import RTX_4090, RTX_5070, Sandbox

pytestmark = needs_linux
IN_TORCH = "_ZN3c105Error4whatEv"
CUDNN, JITLINK = "nvidia-cudnn-cu12==9.1.0.70", "nvidia-nvjitlink-cu12==12.4.127"
OFFER = "`gpuguard fix`"
CHECK = """if True:
    import gpuguard, json
    from gpuguard._core.render import render
    print(json.dumps([render(each) for each in gpuguard.check() if each.severity == "error"]))
"""


@pytest.fixture
def box(tmp_path):
    """A healthy torch 2.6 on an RTX 4090, in an environment that has no other CUDA library."""
    box = Sandbox(tmp_path, RTX_4090)
    small_torch(box.site, "2.6.0+cu124")
    files = {name: text for name, text in wheels.torch_files("2.6.0+cu124").items() if name.endswith((".h", "n.py"))}
    install(box.site, "torch", "2.6.0", files, [CUDNN, JITLINK])
    install(box.site, "triton", "3.2.0", {"triton/__init__.py": "__version__ = '3.2.0'"})
    build(box.site / "triton/_C/libtriton.so")
    return box


def errors(box):
    return json.loads(box.succeed(box.python, "-c", CHECK))


def linked(box, path, symbol=IN_TORCH, links=(), source=""):
    build(box.site / path, calls=[symbol], links=[box.site / "torch/lib/libc10.so", *links], source=source)


def test_sound_extensions_raise_no_alarm(box):
    linked(box, "engine/_C.so")
    linked(box, "engine/_ops_torch26.so")
    linked(box, "engine/_ops_torch28.so", ABSENT_FROM_TORCH)  # a variant that the package does not load here
    install(box.site, "engine", "1.0", requires=["torch==2.5.1"])
    assert errors(box) == []


@pytest.mark.parametrize(
    ("library", "spoil", "wheel"),
    [
        ("cudnn/lib/libcudnn.so.9", lambda path: path.rename(path.with_suffix(".8")), CUDNN),
        ("nvjitlink/lib/libnvJitLink.so.12", lambda path: path.write_bytes(path.read_bytes()[:2000]), JITLINK),
    ],
    ids=["torch's own, replaced by an older one", "cuSPARSE's, cut off"],
)
def test_a_torch_that_cannot_load_gets_the_wheel_that_it_pins(box, library, spoil, wheel):
    spoil(box.site / "nvidia" / library)
    (message,) = errors(box)
    assert f"cannot be imported: it needs {library.rpartition('/')[2]}" in message
    assert f"--force-reinstall {wheel}\n" in message
    assert OFFER in message


def test_an_xformers_for_another_cuda_is_not_said_to_work(box):
    linked(box, "xformers/_C.so", links=[build(box.folder / "libcudart.so.10")])
    facts = {"version": {"torch": "2.6.0+cu102"}, "env": {"TORCH_CUDA_ARCH_LIST": "8.0"}}
    install(box.site, "xformers", "0.0.29.post3", {"xformers/cpp_lib.json": json.dumps(facts)}, ["torch==2.6.0"])
    (message,) = errors(box)
    assert "_C.so needs libcudart.so.10" in message
    assert "--force-reinstall xformers==0.0.29.post3" in message


def test_an_engine_for_cudnn_8_is_brought_to_torchs_cudnn(box):
    install(box.site, "ctranslate2", "4.4.0", {"ctranslate2.libs/libcudnn-463fd6d5.so.8.9.7": ""})
    build(box.site / "nvidia/cublas/lib/libcublas.so.12")
    (message,) = errors(box)
    assert "'ctranslate2>=4.5.0,<5'" in message
    assert "nvidia-" not in message


def test_an_extension_is_found_however_it_was_installed_and_whatever_it_requires(box):
    for path in ("silent/_C.so", "legacy/_C.so", "../checkout/edited/_C.so", "../src/mapped/_C.so"):
        linked(box, path, ABSENT_FROM_TORCH)
    install(box.site, "silent", "1.0")
    files = {
        "legacy/__init__.py": "",
        "legacy-1.0-py3.11.egg-info/PKG-INFO": "Name: legacy\nVersion: 1.0\n",
        "__editable__.edited-1.0.pth": f"{box.site.parent / 'checkout'}\n",
        "__editable___mapped_1_0_finder.py": f"MAPPING = {{'mapped': '{box.site.parent / 'src/mapped'}'}}\n",
    }
    for name, listed in (("edited", "__editable__.edited-1.0.pth"), ("mapped", "__editable___mapped_1_0_finder.py")):
        files[f"{name}-1.0.dist-info/METADATA"] = f"Name: {name}\nVersion: 1.0\n"
        files[f"{name}-1.0.dist-info/RECORD"] = f"{listed},,\n"
    write(box.site, files)
    found = errors(box)
    names = {re.search(r"(\w+) 1.0 does not load", message)[1] for message in found}
    assert names == {"silent", "legacy", "edited", "mapped"}
    for message in found:  # the index may have an unrelated project by that name, and no installer cures this
        assert not re.search(rf"--no-binary|PACKAGE|{OFFER}", message)


def test_an_application_gets_its_own_torch_although_one_of_its_libraries_is_sound(box):
    linked(box, "kernels/allocator.so")
    linked(box, "kernels/_C.so", ABSENT_FROM_TORCH)
    install(box.site, "kernels", "0.3")  # it names no torch, as sgl-kernel does not
    install(box.site, "server", "1.0", requires=["torch==2.8.0", "kernels==0.3"])
    (message,) = errors(box)
    assert "kernels 0.3 does not load" in message
    assert "torch==2.8.0+cu12" in message
    assert OFFER in message


def test_a_torchvision_without_cuda_is_replaced(box):
    version = {"torchvision/version.py": "__version__ = '0.21.0+cpu'\n"}
    install(box.site, "torchvision", "0.21.0+cpu", version, ["torch==2.6.0"])
    (message,) = errors(box)
    assert "built without CUDA" in message
    assert "torchvision==0.21.0+cu124" in message


@pytest.mark.parametrize(("arch", "is_lacking"), [(75, True), (86, False)])
def test_an_extension_without_code_for_the_card(box, arch, is_lacking):
    cubin = struct.pack("<H2xIQ12xI8xQ", 2, 48, 0, arch, 0)
    image = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(cubin)) + cubin
    linked(box, "splat/_C.so", source=f"const unsigned char image[] = {{{','.join(map(str, image))}}};")
    install(box.site, "splat", "1.0")
    found = "\n".join(errors(box))
    assert bool(re.search(r"(?s)splat 1.0 has no code for .*sm_89.*TORCH_CUDA_ARCH_LIST=8\.9", found)) == is_lacking
    assert bool(found) == is_lacking


def test_one_report_asks_for_one_version_of_each_package(box):
    box.gpu = RTX_5070
    install(box.site, "torchaudio", "2.9.1", requires=["torch==2.9.1"])  # as a launcher's pin of torch leaves it
    install(box.site, "torchvision", "0.20.1", requires=["torch==2.5.1"])
    (box.site / "nvidia/cudnn/lib/libcudnn.so.9").unlink()
    found = errors(box)
    wanted = set(re.findall(r"([\w-]+)==(\S+)", "\n".join(message.partition("fix:")[2] for message in found)))
    assert len(found) >= 4
    assert sorted(name for name, _ in wanted) == ["torch", "torchaudio", "torchvision"]
