"""Reading the cards, from the simulator's NVML and CUDA driver."""

import ast

import pytest

SETTINGS = """
import ctypes, os
from gpuguard._machine import gpus

def attachments():
    return ctypes.c_int.in_dll(ctypes.CDLL(None), "simgpu_nvml_attachments").value

def visible(setting, order="FASTEST_FIRST"):
    os.environ.update(CUDA_VISIBLE_DEVICES=setting, CUDA_DEVICE_ORDER=order)
    return [gpu.arch for gpu in gpus.visible_gpus()]

def unsupported(*arguments):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

import pynvml
"""


def answer(computer, script, **env):
    return ast.literal_eval(computer.python("-c", SETTINGS + script, env=env).output)


def test_no_card_is_opened_for_the_driver_or_for_hidden_cards(machine):
    script = "print([str(gpus.read_driver().driver.cuda), visible(''), visible('-1'), attachments()])"
    assert answer(machine(gpu="p40 t4", driver="551.61"), script) == ["12.4", [], [], 0]


def test_an_index_means_what_it_means_to_cuda(machine):
    script = """
os.environ["SIMGPU_FASTEST"] = "1"
uuid = "GPU-00000000-0000-0000-0000-000000000001"
print([visible("0"), visible("1"), visible("1,0"), visible("0,7,1"), visible("0", "PCI_BUS_ID"), visible(uuid)])
"""
    assert answer(machine(gpu="p40 rtx4090"), script) == [[89], [61], [61, 89], [89], [61], [61]]


def test_the_newest_card_need_not_be_the_fastest(machine):
    assert answer(machine(gpu="v100 t4"), "print(visible('0'))") == [70]


def test_alike_cards_start_no_child(machine):
    script = "gpus._ask_cuda = None; print([visible('1'), visible('2'), visible('MIG-1234')])"
    assert answer(machine(gpu="h100 h100"), script) == [[90], [], [90]]


@pytest.mark.parametrize("query", ["nvmlDeviceGetName", "nvmlDeviceGetUUID", "nvmlSystemGetDriverVersion"])
def test_a_card_is_found_where_nvml_lacks_a_query(machine, query):
    script = f"pynvml.{query} = unsupported; found = gpus.read_nvml(); print([found.gpus[0].arch, found.problem])"
    assert answer(machine(gpu="orin"), script) == [87, ""]


def test_a_jetson_without_nvml_is_read_through_cuda(machine):
    script = """
pynvml.nvmlInitWithFlags, gpus.JETSON_RELEASE_FILE = unsupported, os.__file__
print([*map(str, gpus.read_nvml().gpus), str(gpus.read_nvml().driver.cuda)])
"""
    assert answer(machine(gpu="orin", driver="540.4"), script) == ["Orin (sm_87)", "12.2"]


P40, RTX_4090, H100, UNLISTED = "0x1b38", "0x2684", "0x2330", "0x4000"


@pytest.mark.parametrize(
    ("gpu", "bus", "visible", "is_suspect", "opens_cards"),
    [
        ("rtx4090 h100", [RTX_4090, H100], None, False, False),
        ("p40", [P40], None, True, False),
        ("p40", [P40], "", False, False),
        ("p40 rtx4090", [P40, RTX_4090], None, True, True),
        ("p40 rtx4090", [P40, RTX_4090], "0", False, True),
        ("p40 rtx4090", [P40, RTX_4090], "1", True, True),
        ("rtx4090", [P40, RTX_4090], None, False, True),  # a container that was given one of the host's cards
        ("p40", [UNLISTED], None, True, True),
        ("p40", [], None, True, True),  # Windows and WSL2
    ],
)
def test_cards_are_opened_only_if_the_bus_leaves_a_doubt(machine, tmp_path, gpu, bus, visible, is_suspect, opens_cards):
    for slot, device_id in enumerate(bus):
        (tmp_path / str(slot)).mkdir()
        for name, value in {"vendor": "0x10de", "class": "0x030200", "device": device_id}.items():
            (tmp_path / str(slot) / name).write_text(f"{value}\n")
    script = f"""
from pathlib import Path
from gpuguard._machine.suspects import has_suspect_gpu
os.environ["SIMGPU_FASTEST"] = "{len(gpu.split()) - 1}"
print([has_suspect_gpu(lambda arch, driver: arch < 70, Path({str(tmp_path)!r})), attachments() > 0])
"""
    assert answer(machine(gpu=gpu), script, CUDA_VISIBLE_DEVICES=visible) == [is_suspect, opens_cards]
