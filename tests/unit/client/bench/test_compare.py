"""Comparisons and the report."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rich.cells import cell_len

from tests.support.bench.commands import cli
from tests.support.real_data import DATA
from vllm_ds4_overlay.client.bench.plots import load_series, plots
from vllm_ds4_overlay.client.bench.result import Result, Sample, cells_of

HOSTILE = "</td><script>document.title='owned'</script><img src=x>$\\frac$ [bold]\x1b[2J"
PUBLISHED = DATA / "llm-inference-bench-result.json"


def save(name, rates, kind="tg", rejected=None, notes=(), **server):
    samples = [
        Sample(context=8, decode_tok_s=r, prefill_tok_s=r, ttft_s=100 / r, itl_ms=9) for r in rates
    ]
    if rejected:
        samples[0].reject("failed", rejected)
    result = Result(kind=kind, started="", complete=True, server=server, cells=cells_of(samples))
    result.notes += notes
    Path(name).write_text(result.as_json())


@pytest.mark.parametrize(
    ("rates", "verdict", "why"),
    [
        ([104, 104, 104], "provisional", "under 5%"),
        ([100, 120, 121], "provisional", "inside the spread"),
        ([119, 120, 121], "better", ""),
        ([79, 80, 81], "worse", ""),
        ([120], "better", "spread unknown"),
    ],
)
def test_only_a_difference_past_five_percent_and_the_spread_is_believed(rates, verdict, why):
    save("a", [99, 100, 101])
    save("b", rates)
    rate, ttft = cli("bench compare a b --json").json["rows"]
    assert (rate["verdict"], rate["why"], ttft["verdict"]) == (verdict, why, verdict)
    assert rate["change"] == pytest.approx(rates[len(rates) // 2] / 100 - 1)


def test_a_rejected_cell_gets_no_verdict_and_its_reason_is_shown():
    save("a", [100, 100])
    save("b", [200, 200], rejected=HOSTILE)
    done = cli("bench compare a b")
    assert "rejected" in done.out and "better" not in done.out and "%" not in done.out
    assert "[bold]" in done.out and "\x1b" not in done.out


def test_only_the_settings_that_differ_are_listed():
    save("a", [100], model="m", profile={"env": {"DS4_LAYOUT": "padded"}})
    save("b", [100], model="m", profile={"env": {"DS4_LAYOUT": "rotated"}}, routes="NCCL")
    assert cli("bench compare a b --json").json["settings"] == {
        "server.profile.env.DS4_LAYOUT": ["padded", "rotated"],
        "server.routes": [None, "NCCL"],
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_saved_on_windows_reads_the_same(encoding):
    save("a", [100])
    Path("b").write_text(Path("a").read_text(), encoding=encoding, newline="\r\n")
    assert cli("bench compare a b --json").json["rows"][0]["change"] == 0


def test_llm_inference_benchs_results_are_held_to_the_same_rules():
    def prefill(tokens, ttft_s, rate):
        return {"prompt_tokens": tokens, "ttft_seconds": ttft_s, "tok_per_sec": rate}

    def decode(streams, rate, **more):
        return {"context_tokens": 0, "concurrency": streams, "aggregate_tps": rate, **more}

    document = {
        "metadata": {"version": "0.4.30"},
        "results": [decode(1, 200), decode(2, 300, num_errors=1), decode(4, -1)],
        "prefill": {
            "8192": prefill(8192, 1, 8192),
            "65536": prefill(65536, 9, 5000),
            "1048576": prefill(1044482, 1, 1044482),
        },
        "coding_peak": {"runs_ok": 10, "summary": {"median_generation_tok_s": 308.7}},
    }
    Path("a").write_text(json.dumps(document))
    rows = cli("bench compare a a --json").json["rows"]
    assert [(r["kind"], r["verdict"]) for r in rows if r["figure"].endswith("tok_s")] == [
        *(("decode", "provisional"), ("decode", "rejected")),
        *(("prefill", "provisional"), ("prefill", "rejected"), ("prefill", "rejected")),
        ("coding", "provisional"),
    ]
    assert cli("bench report a").status == 0


def test_a_secret_in_an_old_file_is_not_passed_on():
    save("a", [100], profile={"flags": {"--otlp-traces-endpoint": "https://me:canary@host/v1"}})
    save("b", [100], labels={"HF_TOKEN": "canary"})
    done = cli("bench compare a b")
    assert "@host/v1" in done.out and "HF_TOKEN" in done.out and "canary" not in done.out
    assert cli("bench report a b").status == 0 and "canary" not in Path("report.html").read_text()


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published result is not here")
def test_a_published_result_is_read():
    save("ours", [150], kind="decode")
    comparison = cli("bench compare --json ours", PUBLISHED).json
    assert comparison["rows"][0]["b"]["median"] == pytest.approx(164.456, abs=0.001)
    assert comparison["settings"]["window_s"] == [None, "20"]


def test_a_comparison_fits_100_columns_and_loses_nothing():
    flags = "Q" * 300 + " " + "\N{CJK UNIFIED IDEOGRAPH-6A21}" * 80
    for name, rates in (("a", [10000, 12000, 19000]), ("b", [11000, 13000, 18000])):
        save(name, rates, "decode", profile={"flags": {"--" + "long-" * 20: flags + name}})
    save("c", [1, 2], "decode", rejected="word " * 60)
    out = cli("bench compare a b").out
    assert out.startswith("decode, B against A: +8.3% at the median; 1 cell: 1 provisional\n")
    assert out.count("Q") == 600
    assert max(map(cell_len, (out + cli("bench compare a c").out).splitlines())) <= 100


def test_the_report_opens_with_a_summary_and_gives_a_caveat_once():
    for name, rate in (("a", 100), ("b", 120), ("c", 80)):
        save(name, [rate] * 2, notes=["No GPU facts.", *["Only this one."] * (name == "c")])
    assert cli("bench report a b c").status == 0
    text = re.sub(r"<[^>]*>", "", Path("report.html").read_text())
    summary, caveats = text.partition("Summary")[2].split("Caveats")
    assert "120 decode tok/s\n+20.0% at the median; 1 cell: 1 better" in summary
    assert "No GPU facts. All results\nOnly this one. c\n" in caveats
    assert text.count("No GPU facts.") == 1


def test_a_configuration_has_one_colour_in_every_kind_and_run():
    files = {"p1": ("tg", "p"), "r1": ("tg", "r"), "p2": ("tg", "p"), "r2": ("prefill", "r")}
    for name, (kind, layout) in files.items():
        save(name, [100], kind, profile={"env": {"DS4_LAYOUT": layout}}, num_blocks=name)
    save("unknown1", [100])
    save("unknown2", [100])
    p1, r1, p2, r2, *unknown = load_series([*map(Path, [*files, "unknown1", "unknown2"])])
    assert (p1.colour, r1.colour) == (p2.colour, r2.colour) and p1.marker != p2.marker
    assert len({one.colour for one in (p1, r1, *unknown)}) == 4
    ((_, svg),) = plots("prefill", [r2])
    assert r1.colour.encode() in svg and p1.colour.encode() not in svg


@pytest.fixture
def page():
    for kind in ("decode", "prefill", "tg", "coding"):
        save(f"{kind} $\\x$ <b>.json", [99, 100], kind, model=HOSTILE, routes=HOSTILE)
    save("rejected.json", [120, 130], rejected=HOSTILE)
    assert cli("bench report", *sorted(Path().iterdir())).status == 0
    return Path("report.html").resolve()


def test_the_report_needs_nothing_else_and_keeps_text_as_text(page):
    text = page.read_text()
    assert text.count("<img") == text.count('src="data:image/svg+xml') == 6
    assert "<script" not in text and "<b>" not in text and "href" not in text
    assert html.unescape(text).count(HOSTILE) >= 9


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_shows_server_text_as_text(page, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/browser", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Benchmark report</title>" in dom and "&lt;script&gt;" in dom
    assert "<script" not in dom and dom.count("<img") == 6
