import subprocess

from tests.tools import gpu_check


def test_every_file_with_a_gpu_test_is_run_unless_the_host_lacks_its_package(monkeypatch, capsys):
    marked = subprocess.check_output(["grep", "-rl", "mark[.]gpu", "--include=test_*.py", "tests"], cwd=gpu_check.ROOT)
    files = {name for name in marked.decode().split() if not name.startswith("tests/peers")}
    assert set(gpu_check.gpu_test_files()) == files
    monkeypatch.setattr(gpu_check, "find_spec", lambda package: package != "nixl")
    assert set(gpu_check.gpu_test_files()) == {name for name in files if "/nixl/" not in name} != files
    assert "because nixl is not installed" in capsys.readouterr().out


def test_without_boto3_all_loads_and_without_a_gpu_the_check_says_so(monkeypatch, capfd, tmp_path):
    (tmp_path / "boto3.py").write_text("raise ImportError('make gpu-wheels does not gather it')")
    files = [name for name in gpu_check.gpu_test_files() if not name.startswith(tuple(gpu_check.OPTIONAL))]
    monkeypatch.setattr(gpu_check, "gpu_test_files", lambda: files)
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path)}
    assert gpu_check.check(240, [], hidden) == 2
    out, errors = capfd.readouterr()
    assert "nothing was tested or measured" in errors and "# benchmark" not in out


def test_a_part_is_stopped_at_its_deadline_and_a_failure_is_told():
    assert gpu_check.run(["sleep", "60"], 0.05, {}).startswith("STOPPED")
    assert gpu_check.run(["sh", "-c", "exit $STATUS"], 30, {"STATUS": "3"}) == "FAILED with status 3"
