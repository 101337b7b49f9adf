"""The page, in a real browser against a real server."""

import gzip
import json
import os
import random
import re
import shutil
import zipfile
from urllib.parse import urlencode

import pytest

import gpucast
from gpucast_data.kernels import KERNELS
from tests.manual.pages import ROOT, blocks

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.slow

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WAIT_MS = 90_000
MARKUP = '<img src=x onerror="document.title=1">'
SERVING = {"model": "Qwen/Qwen3-32B", "input_tokens": 1000, "output_tokens": 200, "concurrency": 8}
ADD = """func.func @main(%a: tensor<4096x4096xf32>) -> tensor<4096x4096xf32> {
  %0 = stablehlo.add %a, %a : tensor<4096x4096xf32>
  return %0 : tensor<4096x4096xf32>
}"""


@pytest.fixture(scope="module")
def browser(program):
    expect.set_options(timeout=WAIT_MS)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """A test fails if a script does, or if the security policy blocks something."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.set_default_timeout(WAIT_MS)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults


def settled(page):
    page.locator('#result[aria-busy="false"]').wait_for(state="attached")


def visit(page, server, view, values=None):
    page.goto("about:blank")
    page.goto(f"{server.url}/#{view}" + (f"?{urlencode(values)}" if values else ""))
    settled(page)


def ask(page, **values):
    for name, value in values.items():
        field(page, name).fill(value)
    page.locator("#question button").click()
    settled(page)


def field(page, name):
    return page.locator(f'[id="field-{name}"]')


def error_at(page, name):
    expect(field(page, name)).to_have_attribute("aria-invalid", "true")
    return page.locator(f'[id="field-{name}-error"]').inner_text()


def row_of(page, gpu):
    return page.locator(f'tr:has(input[value="{gpu}"])')


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    return download.value.path()


def nothing_is_cut_off(page):
    too_wide = "[document.documentElement, ...document.querySelectorAll('.scroller')]"
    return not page.evaluate(f"{too_wide}.some((it) => it.scrollWidth > it.clientWidth + 1)")


def test_sizing_by_keyboard_with_links_history_and_errors(page, serve):
    server = serve()
    candidates = ["l40s", "h100-sxm", "h200-sxm", "p4"]
    visit(page, server, "serving", SERVING | {"input_tokens": "1k", "candidates": ", ".join(candidates)})
    asked = {"workload": {"op": "llm_inference"} | SERVING, "candidates": candidates, "by": "cost"}
    best = server.request("POST", "/v1/compare", json.dumps(asked))[1][0]
    for said in (
        f"{best['setup']['gpus']} \N{MULTIPLICATION SIGN} {best['gpu']}",
        f"${best['setup']['usd_per_month']:,.0f} a month",
        f"${best['setup']['usd_per_million_output_tokens']:.2f} out",
        "all 8 users",
    ):
        expect(page.locator("#status")).to_contain_text(said)
    expect(row_of(page, "l40s")).to_contain_text("tp 2")
    expect(page.locator("tr.failed")).to_contain_text("cannot compute in bf16")
    assert nothing_is_cut_off(page)

    ask(page, tp="1")
    expect(row_of(page, "l40s")).to_contain_text(re.compile(r"does not fit: each GPU is [\d.]+.GiB short"))
    expect(row_of(page, "l40s")).not_to_contain_text("$")
    page.get_by_text("More settings").focus()
    for _ in range(12):
        page.keyboard.press("Tab")
        if page.locator("input[type=radio]:focus").count():
            break
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    detail = page.get_by_label("The picked GPU")
    expect(detail).to_contain_text("The weights overflow each l40s")
    expect(detail.get_by_role("img", name="Roofline of l40s")).to_be_visible()
    page.reload()
    expect(detail.locator("h2")).to_have_text("l40s")

    detail.get_by_role("link", name="(tp) 2").press("Enter")
    expect(field(page, "tp")).to_have_value("2")
    expect(row_of(page, "l40s")).not_to_contain_text("does not fit")
    expect(row_of(page, "l40s").locator("input")).to_be_focused()
    page.go_back()
    expect(field(page, "tp")).to_have_value("1")
    expect(row_of(page, "l40s")).to_contain_text("does not fit")
    page.go_forward()
    expect(row_of(page, "l40s")).not_to_contain_text("does not fit")

    # What was typed and not yet sent goes with a click on a heading.
    field(page, "prices").fill("l40s=$0.10; h200=9")
    page.get_by_role("link", name="Tokens a second").press("Enter")
    expect(row_of(page, "l40s")).to_contain_text("$0.20")
    expect(page.locator("#status")).to_contain_text("serves the most tokens")
    expect(page.locator("#by-throughput")).to_be_focused()
    assert "prices=l40s" in page.get_by_role("link", name="Fleet", exact=True).get_attribute("href")

    ask(page, candidates="h200-sxm", **{"slo.ttft_ms": "2,000"})
    field(page, "load").select_option("rate")
    expect(row_of(page, "h200-sxm")).to_contain_text("p95")
    expect(page.locator("#status")).to_contain_text("5 requests a second, within your limits")
    field(page, "load").select_option("users")
    expect(field(page, "concurrency")).to_have_value("8")

    ask(page, candidates="l40s", **{"slo.ttft_ms": "soon"})
    assert error_at(page, "slo.ttft_ms").startswith("“First token (TTFT), ms” must be")
    field(page, "slo.ttft_ms").fill("")
    ask(page, prices="l40s=€0,99")
    assert "US dollars" in error_at(page, "prices")
    ask(page, prices="", input_tokens="1,5")
    assert "whole number" in error_at(page, "input_tokens")
    expect(field(page, "input_tokens")).to_be_focused()
    expect(page.locator("table")).to_have_count(0)
    ask(page, input_tokens="1000", model=MARKUP)
    assert "<img" in error_at(page, "model")
    config = {"model_type": "llama", "hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16}
    ask(page, model=json.dumps(config | {"intermediate_size": 8192, "vocab_size": 32000}, indent=1))
    expect(row_of(page, "l40s")).to_be_visible()

    visit(page, server, "serving", SERVING | {"kv_dtype": MARKUP})
    assert "must be one of" in error_at(page, "kv_dtype")
    expect(field(page, "kv_dtype")).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)
    visit(page, server, "serving", SERVING | {"concurency": 64})
    expect(page.locator("#question form > .error")).to_contain_text('"concurency"')


def test_every_view_and_kernel_answers_on_a_narrow_dark_screen(page, serve):
    server = serve()
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")

    def check():
        settled(page)
        expect(page.locator("#result table").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert not re.search(r"NaN|undefined|null|Infinity|\[object", page.locator("main").inner_html())

    visit(page, server, "kernel", {"m": 64, "n": 4096, "k": 4096, "candidates": "h100, l4"})
    assert field(page, "op").locator("option").all_inner_texts() == list(KERNELS)
    field(page, "op").focus()
    for op in list(KERNELS)[1:]:
        page.keyboard.press("ArrowDown")
        expect(page).to_have_url(re.compile(f"op={op}&"))
        check()
    field(page, "op").select_option("gemm")
    expect(field(page, "m")).to_have_value("64")
    for tab in ("Serving", "Training", "Fleet", "Cluster", "Accuracy"):
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page).to_have_title(f"{tab} · gpucast")
        check()
        if tab in ("Serving", "Training", "Fleet"):
            expect(page.locator("#status strong")).to_be_in_viewport(ratio=1)
            expect(page.locator("#status strong")).to_contain_text("$")
            assert tab == "Fleet" or nothing_is_cut_off(page)

    field(page, "workload").select_option("gemm")
    field(page, "gpu").select_option("l4")
    first = server.request("GET", "/v1/accuracy/applicable?gpu=l4&workload=gemm")[1]["figures"][0]
    expect(page.locator("#status")).to_contain_text(f"on l4: runtime is off by {first['mean']:.0%}")
    page.get_by_text("Every score").click()

    headline = next(
        row
        for row in server.request("GET", "/v1/accuracy")[1]["kernels"]
        if (row["split"], row["target"], row["op"], row["gpu"], row["dtype"])
        == ("unseen_shapes", "runtime", "moe", "all", "all")
    )
    expect(page.locator("tr:has(#op-moe)")).to_contain_text(f"{headline['mean']:.1%}")
    for choice in (
        "Unseen GPU",
        "Kernels' power",
        "LLM serving",
        "LLM training",
        "PyTorch models",
        "Compiled kernels",
    ):
        link = page.get_by_role("link", name=choice, exact=True)
        link.click()
        expect(link).to_have_attribute("aria-current", "true")
        check()


def test_a_cluster_report_from_uploaded_files_and_as_a_saved_page(page, serve, cli, tmp_path):
    visit(page, serve(), "cluster")
    expect(page.locator("#result")).to_contain_text("sacct -a -X -D -P")
    files = {name: next(ROOT.glob(f"examples/made-up-{name}*")) for name in ("jobs", "nodes", "dcgm")}
    jobs = tmp_path / "jobs.txt"
    # Over a mebibyte, which the page gzips.
    jobs.write_text(files["jobs"].read_text().replace("made-up-vision", MARKUP) + "#\n" * 2**19)
    given = {"jobs": jobs, "nodes": files["nodes"], "metrics": files["dcgm"]}
    for name, path in given.items():
        field(page, name).set_input_files(path)
    ask(page)
    report = gpucast.cluster_report(**given)
    expect(page.locator("#status")).to_contain_text(f"${report['waste_usd_per_month']:,.0f} a month")
    expect(page.get_by_role("region", name="Nodes that are down")).to_contain_text("Power supply")
    expect(page.get_by_role("region", name="By account")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    assert not re.search(r"NaN|undefined|null|\[object", page.locator("main").inner_html())

    field(page, "hide_names").select_option("true")
    ask(page)
    assert not re.search(r"user\d|made-up-|<img", page.locator("#result").inner_text())
    field(page, "nodes").set_input_files({"name": "n.txt", "mimeType": "text/plain", "buffer": b"hello"})
    ask(page)
    assert "scontrol" in error_at(page, "nodes")

    options = [part for name, path in given.items() for part in (f"--{name}", path)]
    assert cli("cluster", "report", *options, "--report", tmp_path / "report.html").status == 0
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("td", has_text=MARKUP).first).to_be_visible()
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True] * 5
    assert all(url.startswith(("file:", "data:")) for url in asked)


def test_mlir_pasted_or_from_a_file(page, serve):
    pytest.importorskip("iree.compiler")
    visit(page, serve(), "mlir")
    kernels = page.get_by_role("region", name="Kernels")
    expect(kernels).to_contain_text("with logistic, multiply")
    ask(page, text="\n" + ADD.replace("%a, %a", "%a, %b"), candidates="l4")
    assert "3: %0 = stablehlo.add %a, %b" in error_at(page, "text")
    selected = field(page, "text").evaluate("(box) => box.value.slice(box.selectionStart, box.selectionEnd)")
    assert selected.strip().startswith("%0 = stablehlo.add %a, %b")

    ask(page, text=ADD + "\n//" + " padding" * 3000)
    expect(kernels).to_contain_text("stablehlo.add")
    assert len(page.url) < 200
    page.reload()
    expect(kernels).to_contain_text("stablehlo.add")

    field(page, "source").select_option("file")
    field(page, "file").set_input_files(
        {"name": "add.mlir", "mimeType": "text/plain", "buffer": ADD.encode()}
    )
    ask(page)
    expect(kernels).to_contain_text("stablehlo.add")
    field(page, "source").select_option("text")
    expect(field(page, "text")).to_have_value(re.compile("padding$"))


def test_a_plan_from_a_trace_is_cancelled_kept_and_handed_on(page, browser, serve, tmp_path):
    draw = random.Random(0).randint
    lines = [f"{at * 250};{draw(100, 2000)};{draw(20, 200)}" for at in range(600)]
    content = "\r\n".join(["\ufeffArrival ms;Input Tokens;Output Tokens", *lines]).encode()
    trace, bad = tmp_path / "requests.csv.gz", tmp_path / "bad.csv"
    trace.write_bytes(gzip.compress(content.decode().encode("utf-16")))
    asked = {"model": "meta-llama/Llama-3.1-8B", "source": "trace", "slo.tpot_ms": 50, "serving.tp": 1}
    visit(page, serve(), "fleet", asked | {"prices": "h100-sxm=2.99, l40s=0.99"})
    assert error_at(page, "trace") == "Choose a file."
    for wrong, cause in (
        (b"a,b\n1,2\n", "column"),
        (b"PK\3\4\0", "not text"),
        (b"", "empty"),
    ):
        bad.write_bytes(wrong)
        field(page, "trace").set_input_files([])
        field(page, "trace").set_input_files(bad)
        ask(page)
        assert cause in error_at(page, "trace")

    field(page, "trace").set_input_files(trace)
    page.route("**/v1/plan/fleet", lambda route: None)  # As a plan that never ends.
    page.locator("#question button").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled.")
    page.unroute("**/v1/plan/fleet")
    page.reload()
    settled(page)
    plan = {"model": asked["model"], "traffic": {"trace": str(trace)}, "slo": {"tpot_ms": 50}}
    summary = gpucast.plan(
        "fleet", plan | {"serving": {"tp": 1}, "prices": {"h100-sxm": 2.99, "l40s": 0.99}}
    )["summary"]
    expect(page.locator("#status")).to_contain_text(f"${summary['usd_per_hour'][0]:.2f} an hour")
    expect(page.locator(".tiles")).to_contain_text("of 600 replayed requests")
    expect(page.locator(".plots svg path.line")).to_have_count(4)

    assert nothing_is_cut_off(page)

    assert "<h1>" in downloaded(page, "Report").read_text()
    assert "README.txt" in zipfile.ZipFile(downloaded(page, "Deployment")).namelist()
    saved = tmp_path / "plan.json"
    shutil.copy(downloaded(page, "Plan file"), saved)
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#tools")).to_contain_text("send the plan file too")

    colleague = browser.new_page()
    colleague.goto(page.url)
    assert "Choose requests.csv.gz again" in error_at(colleague, "trace")
    field(colleague, "source").select_option("file")
    field(colleague, "file").set_input_files(saved)
    ask(colleague)
    expect(colleague.locator("#status")).to_have_text(page.locator("#status").text_content())
    colleague.close()

    ask(page, **{"slo.tpot_ms": "0.01"})
    assert "tpot_ms" not in error_at(page, "slo.tpot_ms")


def test_a_token_is_asked_for_and_kept_out_of_the_address(page, serve):
    token = "0123456789abcdef-for-a-test"
    server = serve(env={"GPUCAST_READ_TOKENS": token})
    page.goto(f"{server.url}/#kernel?m=64&n=64&k=64&candidates=l4")
    box = page.get_by_label("Bearer token")
    expect(box).to_be_focused()
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Try again").click()
    box.fill("not-the-token-at-all")
    box.press("Enter")
    expect(page.locator("#token-error")).to_have_text("The server refused that token.")
    box.fill(token)
    box.press("Enter")
    expect(row_of(page, "l4")).to_be_visible()
    page.reload()
    expect(row_of(page, "l4")).to_be_visible()
    assert token not in page.url + page.content() + server.log_file.read_text()

    server.stop()
    ask(page)
    expect(page.locator("#question form > .error")).to_contain_text("cannot be reached")


def test_a_newly_registered_workload_gets_a_form(page, serve, tmp_path):
    """It is that of docs/extending.md, in a copy of the models package."""
    shutil.copytree(ROOT / "models/gpucast_models", tmp_path / "models/gpucast_models")
    for source in blocks("docs/extending.md", "python"):
        if name := re.match(r"# (models/\S+)", source):
            (path := tmp_path / name[1]).parent.mkdir(exist_ok=True)
            path.write_text(source + (path.read_text() if path.exists() else ""))
    folders = os.pathsep.join([str(tmp_path / "models"), os.environ.get("PYTHONPATH", "")])
    visit(page, serve(env={"PYTHONPATH": folders}), "other")
    expect(page.locator("#status")).to_have_text("Fill in the fields.")
    assert sorted(field(page, "op").locator("option").all_inner_texts()) == ["job", "vector_search"]

    profile = json.loads(next(ROOT.glob("tests/**/job-profile-1-traced.json")).read_text())["profile"]
    ask(page, profile=json.dumps(profile), candidates="l4, h100-sxm")
    expect(page.locator("#status")).to_contain_text("the fastest of the 2")

    field(page, "op").select_option("vector_search")
    ask(page, vectors="1000000", dim="0")
    assert "“Dim” must be" in error_at(page, "dim")
    ask(page, dim="768")
    expect(page.locator("#status strong")).to_contain_text("h100-sxm: ")
