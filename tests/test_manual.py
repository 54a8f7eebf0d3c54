"""The README and the pages in docs/: their examples run, and their links lead somewhere."""

import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import HAS_GPU
from torch.distributed.device_mesh import init_device_mesh

import pliant

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DEVICE = "cuda" if HAS_GPU else "cpu"


def blocks_of(name, language):
    return [code for kind, code in FENCED.findall(PAGES[name].read_text("utf-8")) if kind == language]


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


# ---- What the examples take for granted


def randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def one_call():
    inputs = [randn(1, 8, 256, 64).requires_grad_() for _ in range(3)]
    mask = pliant.create_block_mask(pliant.masks.causal, None, None, 256, 256, DEVICE)
    return dict(zip(["q", "k", "v", "query", "key", "value"], inputs * 2, strict=True), mask=mask)


def packed_sequences():
    ends = torch.tensor([0, 30, 100], device=DEVICE)
    return dict.fromkeys(["query", "key", "value"], randn(100, 2, 64)) | {"cu_seqlens_q": ends, "cu_seqlens_k": ends}


def a_model():
    def project(layer, positions):
        return randn(3, len(positions), 3, positions.shape[1], 64)

    def decode(step):
        query, key, value = project(0, step.positions)
        step.append(key, value)
        return step.attend(query, step.block_mask())

    return {"project": project, "decode": decode, "graph": torch.cuda.CUDAGraph() if HAS_GPU else None}


def a_layer():
    return {"self": SimpleNamespace(training=True, sinks=randn(8))}


def one_rank():
    backend, store = "nccl" if HAS_GPU else "gloo", torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    mesh = init_device_mesh(DEVICE, (1,), mesh_dim_names=("cp",))
    return {"mesh": mesh, "length": 256, "tokens": randn(1, 256), "mask_mod": pliant.masks.causal, "score_mod": None}


# Each is found by a word of the example.
GIVEN = {"cu_seqlens_q": packed_sequences, "project(": a_model, "self.": a_layer, "mesh[": one_rank}
NEEDS_A_GPU = "torch.cuda.graph", '"TRITON"'
NEEDS_A_PACKAGE = {"pliant.plot": "matplotlib", "from_pretrained": "transformers"}


@pytest.fixture
def run_page(monkeypatch, tmp_path):
    """Runs a page's examples in order, and returns their variables. Those for a GPU run only on one."""

    def run(name):
        names = {"torch": torch, "pliant": pliant, **one_call()} if name != "README" else {}
        for number, code in enumerate(blocks_of(name, "python"), 1):
            if HAS_GPU or not any(word in code for word in NEEDS_A_GPU):
                run_example(code.replace('device="cuda"', f'device="{DEVICE}"'), f"{name}.md, example {number}", names)
        return names

    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        yield run
    torch.use_deterministic_algorithms(False)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run_example(code, title, names):
    for word, package in NEEDS_A_PACKAGE.items():
        if word in code:
            pytest.importorskip(package)
    for word, given in GIVEN.items():
        if word in code:
            names.update(given())
    try:
        exec(compile(code, title, "exec"), names)
    except OSError as error:
        if "from_pretrained" not in code:
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")


# ---- Examples. The gallery's are the library's own source, to which test_examples.py holds them.


def test_the_readme_trains_its_bias(run_page):
    gradient = run_page("README")["bias"].grad
    assert gradient.isfinite().all() and gradient.any()


def test_explain_prints_what_its_page_shows(run_page, capsys):
    run_page("inspecting")
    before_the_path = lambda text: text[: text.index("source")]
    assert before_the_path(capsys.readouterr().out) == before_the_path(blocks_of("inspecting", "text")[0])
    assert Path("mask.png").exists()


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks_of(name, "python") and name not in ("README", "inspecting", "gallery")]
)
def test_examples_run(run_page, name):
    results = [x for x in run_page(name).values() if isinstance(x, torch.Tensor)]
    assert all(x.isfinite().all() for x in results)


# ---- Links


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link into the repository."""
    links = re.findall(r"(?:\]\(|src=\")(?!https?:)([^)\"#]*)#?([^)\"]*)", re.sub(r"`.*?`", "", prose_of(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    links = links_of(PAGES[name])
    assert [(path, x) for path, x in links if not path.exists() or (x and x not in anchors_of(path))] == []


def test_the_readme_links_every_page():
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} <= {path for path, _ in links_of(PAGES["README"])}


def test_the_api_page_has_every_public_name():
    text = PAGES["api"].read_text("utf-8")
    assert [name for name in (*pliant.__all__, *pliant.errors.__all__) if not re.search(rf"\b{name}\b", text)] == []
