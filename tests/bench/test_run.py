import json


def test_the_benchmark_checks_parity_and_reports_every_row(python, tmp_path):
    out = tmp_path / "bench.json"
    flags = [
        "--device",
        "cpu",
        "--size",
        "8",
        "--batch",
        "8",
        "--rounds",
        "1",
        "--skip",
        "compile",
        "--out",
        str(out),
    ]
    assert "images/s" in python("bench/run.py", *flags)
    rows = json.loads(out.read_text())["rows"]
    assert list(rows) == ["eager fp32", "+ AMP, channels-last, fused Adam", "ganforge"]
    assert rows["eager fp32"]["over_eager"] == 1
    assert all(row["parity"]["losses"] < 0.01 for row in rows.values())
