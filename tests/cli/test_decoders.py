import csv
import json
from pathlib import Path

import pytest

from ipusim import DecoderProfile, Error, Profile
from tests.support.decoders import LLAMA, TINY, tiny_decoder, uncached_logits

MODEL = f"{LLAMA} --target bow --set tiles=16 " + " ".join(f"--dim {x}={n}" for x, n in TINY.items())
DECODER = f"{MODEL} --max-length 16 --prompt-length 6"


def greedy(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(uncached_logits(text).argmax()))
    return text[len(prompt) :]


def test_generate_continues_each_prompt_until_it_stops(ipusim):
    first, second = greedy([5, 17, 3], 4), greedy([9], 4)
    status, out, _ = ipusim(
        f"generate {MODEL} --ids 5,17,3 --ids 9 --max-new-tokens 4 --stop {first[1]} --json"
    )
    result = json.loads(out)
    assert first[1] not in (first[0], *second)
    assert (status, result["tokens"], result["texts"]) == (0, [first[:2], second], None)
    assert [result["decoding"][x] for x in ("max_length", "prompt_length", "batch")] == [7, 3, 2]


def test_generate_samples_one_prompt_in_every_row(ipusim):
    out = ipusim(
        f"generate {DECODER} --ids 5,17 --batch 2 --temperature 2 --top-k 30 --seed 3 --max-new-tokens 5"
    )[1]
    decoder = tiny_decoder()
    rows = decoder.generate([[5, 17]] * 2, 5, temperature=2, top_k=30, seed=3).tolist()
    assert rows[0] != rows[1]
    assert out.split()[:2] == [",".join(map(str, row)) for row in rows]
    assert f"{decoder.profile(temperature=2, top_k=30).tokens_per_second:,.1f} tokens/s" in out


@pytest.mark.slow
def test_generate_takes_text_through_a_named_tokenizer(ipusim):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    new = greedy([5, 17, 3], 3)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(80)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{new[2]}").save_pretrained("words")
    out = ipusim(f"generate {MODEL} --prompt 'w5 w17 w3' --tokenizer words")[1]
    assert out.splitlines()[0] == f"w5 w17 w3 w{new[0]} w{new[1]}"


def test_a_profile_has_both_rates_and_opens_again(ipusim):
    status, out, _ = ipusim(f"profile {DECODER} --batch 2 --ipus 2 --json -o saved")
    printed, saved, expected = json.loads(out), DecoderProfile.load("saved"), tiny_decoder(ipus=2).profile()
    assert status == 0
    assert printed == saved.to_dict() == json.loads(Path("saved/profile.json").read_text())
    assert printed["decoding"]["first_token_seconds"] == expected.prefill.seconds > expected.decode.seconds
    assert printed["decoding"]["tokens_per_second"] == 2 / expected.decode.seconds
    assert saved.prefill.cycles == Profile.load("saved/prefill").cycles == expected.prefill.cycles

    ipusim(f"profile {DECODER} -o saved/prefill")
    with pytest.raises(Error, match="different compilations"):
        DecoderProfile.load("saved")
    ipusim("profile example:mlp -o saved")
    with pytest.raises(Error, match="not the profile of a decoder"):
        DecoderProfile.load("saved")


def test_ir_prints_both_programs(ipusim):
    out = ipusim(f"ir {DECODER} --lowered")[1]
    assert [line for line in out.splitlines() if line.startswith("program")] == [
        "program decode",
        "program prefill",
    ]


def test_a_plan_keeps_the_lengths(ipusim):
    status, out, _ = ipusim(f"fit {DECODER} --budget 0.01 -o plan.toml")
    decoding = json.loads(ipusim(f"profile {LLAMA} --plan plan.toml --json")[1])["decoding"]
    assert (status, decoding["max_length"], decoding["prompt_length"]) == (0, 16, 6)
    assert f"makes {decoding['tokens_per_second']:,.1f} tokens/s" in out


def test_a_sweep_of_lengths_resumes(ipusim):
    command = f"sweep {MODEL} --prompt-length 6 --vary batch=2 -j 1 -o rates.csv --vary max-length=16"
    assert ipusim(command)[0] == 0
    status, out, _ = ipusim(f"{command},4")
    with open("rates.csv") as file:
        done, failed = csv.DictReader(file)
    assert status == 0 and "tokens/s" in out and "counts the prompt too" in failed["error"]
    assert float(done["tokens_per_second"]) == tiny_decoder().profile().tokens_per_second


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"generate {MODEL}", "with --prompt, or as token ids"),
        (f"generate {MODEL} --prompt Hello", "name one with --tokenizer"),
        (f"generate {MODEL} --ids 1,b", "--ids"),
        (f"generate {MODEL} --ids ''", "is empty"),
        (f"generate {MODEL} --ids 1 --replicas 0", "replicas must be"),
        (f"generate {DECODER} --ids 1,2", "max_length is 16"),
        (f"profile {DECODER} --pipeline --ipus 2", "does not take pipeline"),
        ("profile example:mlp --max-length 8", "no decoder"),
        ("profile example:gpt2 --batch 2", "--dim batch=N"),
        (f"run {DECODER}", "the command generate"),
    ],
)
def test_refusals(ipusim, command, message):
    status, _, error = ipusim(command)
    assert status == 2 and message in error
