import json
import zipfile

import pytest
import torch
from torch import nn

from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.torch import TracedStep
from gpucast_models.workloads.torch.programs import save_trace, trace_program
from gpucast_models.workloads.torch.tracing.step import trace_module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.first, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.first.weight

    def forward(self, images, scale):
        with torch.no_grad():
            images = images * scale
        tokens = self.tied(self.first(self.norm(self.conv(images)).flatten(2).transpose(1, 2)))
        heads = tokens.reshape(images.shape[0], -1, 2, 8).transpose(1, 2)
        left, right = nn.functional.scaled_dot_product_attention(heads, heads, heads).chunk(2, -1)
        return (left + right).clamp(min=-torch.inf, max=1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "net.pt2"
    program = torch.export.export(
        Net().eval(), (torch.ones(4, 3, 8, 8), 2), dynamic_shapes=({0: torch.export.Dim.AUTO}, None)
    )
    torch.export.save(program, path)
    return path


def rewritten(path, to, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(to, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return str(to)


@pytest.mark.parametrize(("inputs", "batch"), [(None, 4), ("32x3x8x8", 32), ("images=32x3x8x8:fp32", 32)])
def test_an_exported_program_traces_as_its_module_does(exported, inputs, batch):
    step = TracedStep(autocast="bf16")
    direct = trace_module(Net(), (torch.empty(batch, 3, 8, 8), 2), step)
    trace = trace_program(str(exported), inputs, step)
    assert (trace.ops, trace.parameters) == (direct.ops, direct.parameters)


def test_an_exported_program_can_be_trained(exported):
    trace = trace_program(str(exported), None, TracedStep(training=True))
    assert trace.memory.gradients == 4 * trace.parameters


def test_only_the_graph_of_an_archive_is_read(exported, tmp_path):
    path = rewritten(
        exported, tmp_path / "bare.pt2", lambda name, data: data if name.endswith(".json") else b"?"
    )
    assert trace_program(path, None, TracedStep()) == trace_program(str(exported), None, TracedStep())


@pytest.mark.parametrize(
    "target", ["builtins.print", "torch.ops.aten.save.default", "torch.ops.higher_order.cond"]
)
def test_a_graph_may_call_only_kernels(exported, tmp_path, target):
    def change(name, data):
        return data.replace(b"torch.ops.aten.linear.default", target.encode())

    with pytest.raises(InputError, match="cannot be traced"):
        trace_program(rewritten(exported, tmp_path / "odd.pt2", change), None, TracedStep())


def test_an_operator_of_another_library_is_kept_by_name(exported, tmp_path):
    def change(name, data):
        return data.replace(b"torch.ops.aten.linear.default", b"torch.ops.acme.fast.default")

    trace = trace_program(rewritten(exported, tmp_path / "custom.pt2", change), None, TracedStep())
    assert sum(op.count for op in trace.ops if op.name == "acme::fast") == 2


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(
        "import torch\n"
        "def bare():\n    return torch.nn.Linear(2**20, 2**20).half().cuda()\n"
        "def whole():\n    print('building')\n"
        "    return bare(), torch.randn(8, 2**20, device='cuda').half()\n"
        "def broken():\n    raise ValueError('no config')\n"
        "def number():\n    return 3\n"
    )
    monkeypatch.chdir(tmp_path)


def test_a_factory_is_named_by_module_or_by_file(factories, capsys):
    whole = trace_program("my_nets:whole", None, TracedStep())
    assert whole == trace_program("my_nets.py:bare", "8x1048576", TracedStep())
    assert whole.memory.weights == 2 * (2**40 + 2**20)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("program", "inputs", "words"),
    [
        ("my_nets.py:bare", None, "Give inputs"),
        ("my_nets.py:bare", "8x", "An input must be like"),
        ("my_nets.py:bare", "8x8:nn", "An input must be like"),
        ("my_nets.py:bare", "a=8x8 8x8", "a name, or none"),
        ("my_nets.py:broken", None, "my_nets.py, line 8: ValueError: no config"),
        ("my_nets.py:number", None, "must return a torch.nn.Module"),
        ("my_nets.py:absent", None, "nothing called 'absent'"),
        ("no_such_module:net", None, "No module named"),
        ("weights.pt", None, "never loaded"),
        ("absent.pt2", None, "No such file"),
    ],
)
def test_a_bad_program_says_what_to_mend(factories, program, inputs, words):
    with pytest.raises(InputError, match=words):
        trace_program(program, inputs, TracedStep())


@pytest.fixture
def saved(tmp_path):
    trace = trace_module(Net(), (torch.empty(4, 3, 8, 8), 2), TracedStep(training=True, optimizer="sgd"))
    save_trace(trace, tmp_path / "net.json")
    return trace, tmp_path / "net.json"


def test_a_saved_trace_opens_whole_and_keeps_its_step(saved):
    trace, path = saved
    assert trace_program(str(path), None, TracedStep()) == trace
    with pytest.raises(InputError, match="made with autocast None"):
        trace_program(str(path), None, TracedStep(autocast="fp16"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "Upgrade gpucast"),
        ({"format": None}, "not a trace"),
        ({"ops": []}, "damaged"),
        ({"tensors": []}, "damaged"),
        ({"memory": {"weights": -1}}, "damaged"),
    ],
)
def test_a_damaged_trace_is_refused(saved, change, words):
    _, path = saved
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=words):
        trace_program(str(path), None, TracedStep())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_tied_weights_are_counted_once(tmp_path, device):
    with torch.device(device):
        module, rows = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(5))), torch.ones(4, 64)
    module[4].weight = module[0].weight
    program = torch.export.export(module, (rows,))
    torch.export.save(program, tmp_path / "net.pt2")
    for trace in (
        trace_program(str(tmp_path / "net.pt2"), None, TracedStep()),
        trace_program(program, None, TracedStep()),
    ):
        assert (trace.parameters, trace.memory.weights) == (4 * 64**2, 16 * 64**2)


def test_only_the_dynamic_sizes_of_an_exported_program_can_change(exported):
    with pytest.raises(InputError, match=r"exported as \?x3x8x8, got 4x3x16x16"):
        trace_program(str(exported), "4x3x16x16", TracedStep())
