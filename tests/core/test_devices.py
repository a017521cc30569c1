"""Finding GPUs, with a stand-in for the functions of NVIDIA's driver."""

import ctypes
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from support import ROOT

from tokenmill.core.backends.cuda import devices
from tokenmill.errors import RequestError

H100 = (b"NVIDIA H100\0   ", 9, 0)
L4 = (b"NVIDIA L4\0", 8, 9)
T4 = (b"Tesla T4\0", 7, 5)


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def install(monkeypatch):
    """Returns a function that makes the driver report those GPUs."""
    driver = pytest.importorskip("cuda.bindings.driver")
    monkeypatch.setattr(devices, "_require_package", lambda *_: None)
    monkeypatch.setattr(devices, "_require_driver", lambda: None)
    done = driver.CUresult.CUDA_SUCCESS

    def install(gpus=(), version=12040, start="CUDA_SUCCESS"):
        def get_version():
            if isinstance(version, Exception):
                raise version
            return done, version

        def get_attribute(attribute, index):
            _, major, minor = gpus[index]
            return done, major if attribute.name.endswith("MAJOR") else minor

        monkeypatch.setattr(driver, "cuDriverGetVersion", get_version)
        monkeypatch.setattr(driver, "cuInit", lambda flags: (getattr(driver.CUresult, start),))
        monkeypatch.setattr(driver, "cuDeviceGetCount", lambda: (done, len(gpus)))
        monkeypatch.setattr(driver, "cuDeviceGet", lambda index: (done, index))
        monkeypatch.setattr(driver, "cuDeviceGetName", lambda size, index: (done, gpus[index][0]))
        monkeypatch.setattr(driver, "cuDeviceGetAttribute", get_attribute)

    return install


def test_the_visible_gpus_are_listed(install):
    install([H100, L4])
    assert devices.usable_gpus() == [("NVIDIA H100", 90), ("NVIDIA L4", 89)]


@pytest.mark.parametrize(
    ("machine", "sentence"),
    [
        ({"gpus": [H100], "version": 11080}, "too old .* 525"),
        ({"version": RuntimeError("no cuGetProcAddress_v2")}, "too old .* 525"),
        ({"start": "CUDA_ERROR_NO_DEVICE"}, "no GPU; check nvidia-smi"),
        ({"start": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}, "does not work .*DRIVER_MISMATCH"),
        ({"gpus": [H100, T4]}, "Tesla T4 is sm_75"),
    ],
)
def test_each_obstacle_has_its_sentence(install, machine, sentence):
    install(**machine)
    with pytest.raises(RequestError, match=sentence):
        devices.require_gpu()
    assert not devices.has_gpu()


def test_a_missing_driver(monkeypatch):
    monkeypatch.setattr(devices, "_require_package", lambda *_: None)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, load=ctypes.CDLL: load(f"missing-{name}"))
    with pytest.raises(RequestError, match="no NVIDIA driver"):
        devices.require_gpu()


def test_hidden_gpus_are_blamed_on_the_variable(install, monkeypatch):
    install(start="CUDA_ERROR_NO_DEVICE")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RequestError, match="CUDA_VISIBLE_DEVICES=''"):
        devices.require_gpu()


@pytest.mark.parametrize("other_version", [None, "3.6.0"])
@pytest.mark.parametrize("package", ["triton", "cupy-cuda12x", "cuda-bindings"])
def test_a_missing_extra(monkeypatch, package, other_version):
    installed = {"triton": "3.9.0", "cupy-cuda12x": "14.3.0", "cuda-bindings": "12.9.1"}
    installed[package] = other_version

    def version(name):
        if installed[name] is None:
            raise metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(RequestError, match=rf"needs {package} .*pip install .*\[cuda\]"):
        devices.require_gpu()


def test_the_versions_that_are_asked_for_are_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = " ".join(project["optional-dependencies"]["cuda"])
    for name, series in (devices._TRITON, devices._CUPY, devices._BINDINGS):
        assert f"{name}>={series.rstrip('.')}" in extra


@pytest.mark.parametrize("value", ["1", "true", "ON", "y", "Yes", "0", "", "off", "2"])
def test_the_interpreter_is_on_when_triton_says_so(monkeypatch, value):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert devices.is_interpreted() == triton.knobs.env_bool("TRITON_INTERPRET").get()


def test_looking_for_gpus_loads_neither_triton_nor_cupy():
    script = (
        "import sys; from tokenmill.core.backends.cuda import devices; devices.has_gpu()\n"
        "assert not {'triton', 'cupy', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_only_cudas_own_errors_are_faults():
    cupy = pytest.importorskip("cupy")
    illegal_address = 700
    assert devices.is_gpu_fault(cupy.cuda.runtime.CUDARuntimeError(illegal_address))
    assert not devices.is_gpu_fault(cupy.cuda.memory.OutOfMemoryError(1, 1))
    assert not devices.is_gpu_fault(RuntimeError())
