"""Models named hf:NAME, beside transformers."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ipusim
from ipusim.cli.app import app
from ipusim.compiler.sources import open_model
from ipusim.optim import SGD, Adam
from tests.torch_io.eager import SMALL_CHIP, assert_close, assert_same_state

transformers = pytest.importorskip("transformers")

LAYER = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 24}
TEXT = {**LAYER, "vocab_size": 50, "max_position_embeddings": 20}
BERT = "BertForSequenceClassification"
CONFIGS = {
    BERT: TEXT,
    "RobertaForQuestionAnswering": TEXT,
    "BertModel": TEXT,
    "LlamaForCausalLM": {**TEXT, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "T5ForConditionalGeneration": {**LAYER, "vocab_size": 50, "d_ff": 24, "decoder_start_token_id": 0},
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
}
SHORT = {"batch": 2, "sequence": 6}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def saved(name):
        if not (folder := root / name).exists():
            torch.manual_seed(0)
            config = (architecture := getattr(transformers, name)).config_class(**CONFIGS[name])
            config.update({key: 0.0 for key, x in vars(config).items() if "dropout" in key and x})
            architecture(config).save_pretrained(folder)
        return folder

    return saved


@pytest.fixture
def config_only(folder_of, tmp_path):
    def written(name=BERT, **changes):
        config = json.loads((folder_of(name) / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return f"hf:{tmp_path}"

    return written


def compiled(model, dims=SHORT, **options):
    return ipusim.compile(model, dims=dims, target=SMALL_CHIP, **options)


def eager(module, inputs):
    return module(**{name: torch.tensor(x) for name, x in inputs.items()})


@pytest.mark.parametrize(
    ("name", "dims", "training"),
    [
        (BERT, SHORT, False),
        (BERT, SHORT, True),
        ("RobertaForQuestionAnswering", SHORT, True),
        ("LlamaForCausalLM", SHORT, True),
        ("T5ForConditionalGeneration", SHORT | {"decoder_sequence": 3}, False),
        ("ResNetForImageClassification", {"batch": 2, "height": 16, "width": 12}, True),
    ],
)
def test_the_values_are_those_of_transformers(folder_of, name, dims, training):
    model = compiled(f"hf:{folder_of(name)}", dims, optimizer=SGD(lr=0.1) if training else None)
    module = getattr(transformers, name).from_pretrained(folder_of(name)).train(training)
    inputs = model.sample_inputs()
    assert {size for x in inputs.values() for size in x.shape} >= set(dims.values())
    if "attention_mask" in inputs:
        inputs["attention_mask"][1, 4:] = 0
    ours, theirs = model.run(inputs), eager(module, inputs)
    assert set(ours) == {key for key, y in theirs.items() if torch.is_tensor(y)}
    for key in ours:
        assert_close(ours[key], theirs[key], what=key)
    if training:
        theirs.loss.backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert_same_state(model, module)


def test_a_profile_needs_only_the_config_and_is_that_of_the_module(
    folder_of, config_only, monkeypatch, capfd
):
    module = transformers.LlamaForCausalLM.from_pretrained(folder_of("LlamaForCausalLM"))
    name, loads = config_only("LlamaForCausalLM"), []
    capfd.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(type(module), "from_pretrained", lambda *args, **kwargs: loads.append(args))
        model = compiled(name, precision="half")
        ours = model.profile()
    assert not loads and capfd.readouterr() == ("", "")
    inputs = model.sample_inputs() | {"use_cache": False}
    theirs = ipusim.compile(module, inputs=inputs, target=SMALL_CHIP, precision="half").profile()
    assert (ours.cycles, ours.peak_bytes.tolist()) == (theirs.cycles, theirs.peak_bytes.tolist())
    op = ours.op("model.layers.0.mlp.up_proj/linear")
    assert (op.module, op.layer) == ("model.layers.0.mlp.up_proj", "model.layers.0")
    assert op.line.startswith("modeling_llama.py:")
    with pytest.raises(ipusim.Error, match="a run needs the weights"):
        model.run(inputs)


@pytest.mark.parametrize(("declared", "dtype"), [("float16", np.float16), ("bfloat16", np.float32)])
def test_the_dtype_is_the_configs_if_the_ipu_has_it(folder_of, config_only, tmp_path, declared, dtype):
    shutil.copy(folder_of(BERT) / "model.safetensors", tmp_path)
    model = compiled(config_only(dtype=declared))
    logits = model.run(inputs := model.sample_inputs())["logits"]
    expected = eager(getattr(transformers, BERT).from_pretrained(folder_of(BERT)), inputs).logits
    assert logits.dtype == dtype
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)


def test_a_head_that_the_files_lack_is_new_and_says_so(folder_of, config_only, tmp_path):
    shutil.copy(folder_of("BertModel") / "model.safetensors", tmp_path)
    model = compiled(config_only(), optimizer=SGD())
    with pytest.warns(
        ipusim.SimulationWarning, match="has no weights for classifier.bias, classifier.weight"
    ):
        assert model.weights()["classifier.weight"].any()


def test_a_head_that_the_files_hold_apart_is_not_tied(folder_of, config_only, tmp_path):
    name = "T5ForConditionalGeneration"
    module = getattr(transformers, name).from_pretrained(folder_of(name))
    module.lm_head.weight = torch.nn.Parameter(torch.randn_like(module.lm_head.weight))
    module.save_pretrained(tmp_path)
    with pytest.raises(ipusim.Error, match=r"ties 'lm_head\.weight' to 'shared\.weight'"):
        open_model(config_only(name))._pretrained.weight("shared.weight")
    model = compiled(config_only(name, tie_word_embeddings=False))  # as FLAN-T5's says
    inputs = model.sample_inputs()
    assert_close(model.run(inputs)["logits"], eager(type(module).from_pretrained(tmp_path), inputs).logits)


def test_training_resumes_in_another_folder(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(BERT).parent)
    first = compiled(f"hf:{BERT}", optimizer=Adam())
    monkeypatch.chdir(tmp_path)
    first.run(inputs := first.sample_inputs())
    first.save("checkpoint.onnx")
    second = compiled("checkpoint.onnx", optimizer=Adam())
    for each in (first, second):
        each.run(inputs)
    np.testing.assert_equal(second.weights(), first.weights())


def test_without_architectures_it_is_the_base_model_which_needs_a_loss(config_only):
    model = open_model(config_only(architectures=None))
    with pytest.raises(ipusim.Error, match="BertModel has no task head"):
        compiled(model, optimizer=SGD())
    trainer = compiled(model, optimizer=SGD(), loss=ipusim.MeanSquaredError("pooler_output"))
    assert "pooler.dense.weight" in trainer.profile().setup.trained


def test_a_sweep_captures_once_for_each_set_of_dims(config_only, tmp_path, monkeypatch):
    def logged(*args, **kwargs):
        with open(tmp_path / "log", "a") as log:  # a worker is another process
            log.write("x")
        return export(*args, **kwargs)

    export, name = torch.export.export, config_only()
    monkeypatch.setattr(torch.export, "export", logged)
    rows = ipusim.sweep(name, {"tiles": [8, 16], "sequence": [4, 6, 21]}, jobs=1)
    assert (tmp_path / "log").read_text() == "xx"
    assert rows[0]["cycles"] < rows[1]["cycles"] and "positions for 20 tokens" in rows[2]["error"]


def test_it_travels_to_a_cluster_without_its_folder(config_only, tmp_path):
    sent = pickle.dumps(model := open_model(config_only()))
    (tmp_path / "config.json").unlink()
    assert pickle.loads(sent).definition == model.definition


def test_a_command_spares_the_folders_files(config_only, tmp_path):
    with pytest.raises(ipusim.Error, match="an input of this command"):
        app(["profile", config_only(), "--csv", str(tmp_path / "config.json")])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"dims": {"sequence": 21}}, "positions for 20 tokens, so sequence cannot be 21"),
        ({"name": "RobertaForQuestionAnswering"}, {"dims": {"sequence": 19}}, "positions for 18 tokens"),
        ({}, {"dims": {"sequense": 4}}, "did you mean 'sequence'"),
        ({}, {"dims": {"batch": 0}}, "at least 1"),
        ({}, {"shapes": {"input_ids": [1, 4]}}, "takes dims, and no shapes"),
        ({}, {"inputs": {}}, "inputs is for a PyTorch module"),
        ({"model_type": None}, {}, "no model_type"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, {}, "is never run"),
        ({"architectures": ["AutoTokenizer"]}, {}, "has no architecture 'AutoTokenizer'"),
        ({"hidden_size": "wide"}, {}, "not valid.*hidden_size"),
        ({"num_attention_heads": 3}, {}, "describes no BertForSequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quantised"),
    ],
)
def test_refusals(config_only, changes, options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(config_only(**changes), **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "give a name"),
        ("./absent", "no such folder"),
        (".", "has no config.json"),
        ("bad/config.json", "name the folder"),
        ("bad", "cannot be read.*JSON"),
        ("nobody/nothing", "it is no folder here, and on the hub"),
    ],
)
def test_names_that_lead_nowhere(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("bad").mkdir()
    Path("bad/config.json").write_text("{")
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(f"hf:{name}")


def test_the_example_of_fine_tuning_is_short_and_teaches_the_module():
    script = Path(__file__).parents[2] / "examples" / "fine_tune.py"
    assert sum(map(bool, script.read_text().split('"""')[2].splitlines())) < 12
    torch.manual_seed(0)
    made = runpy.run_path(str(script))
    assert made["trainer"].profile().ipus == 2 and made["trainer"].profile().pipeline_cycles
    result = made["module"].eval()(**{name: x[:, 0] for name, x in made["batch"].items()})
    assert result.logits.argmax(1).tolist() == [1, 0, 1, 0] and result.loss < 0.5  # chance gives 0.69
