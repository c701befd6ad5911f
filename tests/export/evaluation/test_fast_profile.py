import bcsdk
from bcsdk.cli.main import main


def test_against_fast_compares_profiles(run_evaluate, fast_bundle, ensemble_data):
    report = run_evaluate(fast_bundle, ensemble_data, "--against", "fast")
    assert "profile exact" in report["about"]["Bundle"]
    assert "profile fast" in report["about"]["Against"]
    assert report["comparisons"]["fast"]["agreement"] > 0.95
    assert report["models"]["fast"]["brier"] != report["brier"]


def test_recalibration_removes_fast_profile(
    fast_bundle, ensemble_data, run_optimizer, tmp_path, capsys
):
    output = str(tmp_path / "new.bcsdk")
    assert (
        main(["evaluate", str(fast_bundle), str(ensemble_data), "--recalibrate", "-o", output]) == 0
    )
    assert "Its fast profile is dropped" in capsys.readouterr().out
    model = bcsdk.load(output)
    assert model.profile == "exact" and model.manifest.fast is None
    assert "gate" not in model.manifest.card.training
    assert set(model.manifest.files) < set(bcsdk.load(fast_bundle).manifest.files)
    assert main(["inspect", output, "--check"]) == 0
    assert run_optimizer(output, tmp_path / "again.bcsdk", heavy_int8=15, heavy_bfloat16=30)


def test_baseline_without_fast_profile_runs_exact(
    run_evaluate, fast_bundle, exact_bundle, ensemble_data
):
    report = run_evaluate(fast_bundle, ensemble_data, "--profile=fast", "--against", exact_bundle)
    assert "profile fast" in report["about"]["Bundle"]
    assert "profile exact" in report["about"]["Against"]
