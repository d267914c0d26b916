"""The `samples` callback."""

import pytest
import torch
import transformers as hf

from tests.support.gallery import entries
from tests.support.pretrained import REVIEWS, as_lines

TEXT = "data=text data.path=rows.jsonl data.context=16 train.batch_size=4 log.every=1"
GPT = f"{TEXT} model=gpt model.layers=1 model.width=16 model.heads=2 task=causal_lm"
BRIEF = "train.duration=4 eval.every=2 optimizer.lr=0.03"
PROMPTS = [
    "+callbacks.samples.prompts=['the food ',rows.jsonl]",
    "+callbacks.samples.max_tokens=20",
]


@pytest.fixture(autouse=True)
def rows(lab):
    lab.write("rows.jsonl", as_lines([{"text": f"{row['text']} jsn."} for row in REVIEWS]))


def texts(run):
    return [(entry["step"], entry["name"], entry["text"]) for entry in entries(run)]


def test_it_changes_nothing_and_is_what_predict_gives_on_any_layout(lab):
    """A schedule-free optimizer validates other weights than it trains."""
    command = f"{GPT} {BRIEF} precision=fp64 optimizer=schedule_free_adamw"
    run = lab.train(command, PROMPTS, "model.dropout=0.1", into="dropout")
    run.assert_identical_to(lab.train(command, "model.dropout=0.1", into="without"))
    options = "--max-tokens 20 --temperature 0.8 --json"
    (row,) = lab.evenstep("predict dropout", ["the food "], options).json
    assert texts(run)[2] == (4, "samples/1", f"the food {row['completion']}")
    assert texts(run)[3][2].startswith("rows.jsonl")

    sharded = lab.train(command, PROMPTS, "parallel=fsdp hardware.devices=2", into="sharded")
    assert texts(sharded) == texts(lab.train(command, PROMPTS))


def test_a_pretrained_model_continues_as_its_library_does(lab, tiny_models):
    model = f"+experiment=finetune_lm model.pretrained={tiny_models / 'gpt2'} {TEXT}"
    sharded = "parallel=fsdp hardware.devices=2 +callbacks.samples.temperature=0"
    run = lab.train(model, BRIEF, PROMPTS, sharded)
    trained = hf.AutoModelForCausalLM.from_pretrained(tiny_models / "gpt2").eval()
    trained.load_state_dict({n.removeprefix("model."): w for n, w in run.weights.items()})
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_models / "gpt2")
    ids = trained.generate(torch.tensor([tokenizer.encode("the food")]), max_new_tokens=20)
    assert texts(run)[2][2] == tokenizer.decode(ids[0], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+experiment=digits", "needs task=causal_lm"),
        (f"{GPT} data.holdout=0", "Add a val split"),
        (f"{GPT} parallel.tensor=2 hardware.devices=2", "parallel.tensor=2 no device"),
        (f"{GPT} data.tokenizer=characters", "holds 'Z'. The character 'Z'"),
        (f"{GPT} ++callbacks.samples.prompts=[]", "callbacks.samples.prompts"),
    ],
)
def test_refusals(lab, arguments, message):
    assert message in lab.refused("run +callbacks.samples.prompts=Z train.duration=4", arguments)
