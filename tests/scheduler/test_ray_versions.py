"""What a job does with a Ray that cannot be started privately, or that is not its cluster's."""

import pytest
from support import BERT, texts

import tokenmill
from tokenmill import RequestError
from tokenmill.options import Options
from tokenmill.scheduler import executor, ray_private, roles
from tokenmill.system import machine


@pytest.fixture(params=["2.10.0", "2.610.0"])
def other_ray(request, monkeypatch):
    monkeypatch.setattr(ray_private, "installed_ray", lambda: request.param)
    monkeypatch.setattr(roles, "installed_ray", lambda: request.param)
    return request.param


def test_workers_become_threads_and_the_job_says_so(other_ray, capsys):
    summary = tokenmill.embed(texts(20), BERT, workers=2, progress=True)
    assert (summary.workers, summary.table) == (0, tokenmill.embed(texts(20), BERT).table)
    assert capsys.readouterr().err.count(f"since Ray {other_ray} cannot be started") == 1


def test_a_long_job_stays_in_this_process(other_ray, monkeypatch, capsys):
    monkeypatch.setattr(executor, "_SECONDS_THAT_REPAY_RAY", 0)
    assert tokenmill.embed(texts(20), BERT, progress=True).workers == 0
    assert "Ray" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("workers", "threads", "total"), [(2, 3, 6), (4, 3, 8), (None, 3, 3), (2, None, None)]
)
def test_the_threads_are_those_of_all_the_workers(monkeypatch, workers, threads, total):
    monkeypatch.setattr(machine, "cpus", lambda: 8)
    options = roles.without_private_ray(Options(workers=workers, threads=threads), print)
    assert (options.workers, options.threads) == (0, total)


def test_an_unchecked_ray_is_never_started(other_ray):
    with pytest.raises(RuntimeError, match="loopback"), ray_private.loopback_only():
        pass


def test_a_cluster_of_another_version_is_named(monkeypatch):
    with ray_private.loopback_only():
        import ray
        from ray._private.utils import check_version_info

    def join(**options):
        check_version_info({"ray_version": "2.40.0", "python_version": "3.12.1"}, "a node")

    monkeypatch.setattr(ray, "init", join)
    expected = f"has Ray 2.40.0 on Python 3.12.1, and this process has Ray {ray.__version__} on"
    with pytest.raises(RequestError, match=expected):
        tokenmill.embed(["fig"], BERT, address="head.invalid:6379")
