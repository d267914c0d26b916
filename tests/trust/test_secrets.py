"""A secret reaches the user's code, and no file, message or upload."""

import hashlib
import pickle

import pytest

from evenstep.compose.app import App
from evenstep.config import credentials
from evenstep.config.targets import bind
from evenstep.errors import UsageError
from tests.support import toys
from tests.support.wandb_files import read_run


def made_up(seed, length=32):
    return hashlib.sha256(seed.encode()).hexdigest()[:length]


SECRET = f"tulip.{made_up('secret', 8)}"
TOKEN = "hf" + "_" + made_up("token")
ENV = {"OPENAI_API_KEY": SECRET}
REFERENCE = "${oc.env:OPENAI_API_KEY}"
MODEL = """\
import hashlib, os
from tests.support.toys import Traced

class Net(Traced):
    def __init__(self, **options):
        super().__init__()
        (given,) = options.values()
        if hashlib.sha256(given.encode()).hexdigest() != os.environ["DIGEST"]:
            raise ValueError(f"{given} is refused")
"""
RUN = f"{toys.IDS} model._target_=mine.Net train.duration=2"


def expect(lab, value):
    lab.write("mine.py", MODEL)
    lab.env["DIGEST"] = hashlib.sha256(value.encode()).hexdigest()


def assert_nowhere(value, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert files
    assert [file for file in files if value.encode() in file.read_bytes()] == []


def job_of(*overrides):
    app = App([*toys.IDS.split(), "model._target_=builtins.dict", *overrides], [])
    return app.job(app.overrides)


def test_a_secret_of_the_environment_is_stored_as_its_reference(lab):
    expect(lab, SECRET)
    command = f"{RUN} +model.api_key={REFERENCE}"
    run = lab.train(command, "wandb=offline checkpoint.copy_to=store", env=ENV)
    assert run.config["model"]["api_key"] == REFERENCE
    assert read_run(next(run.path.rglob("*.wandb")))[0]["model"]["api_key"] == REFERENCE
    lab.train(command, env=ENV)
    assert "already finished" in lab.last.text
    assert REFERENCE in lab.evenstep("run", command, "--cfg job --resolve", env=ENV).out
    for words in (f"plan {command}", f"run {command} --cfg all", "eval run"):
        lab.evenstep(words, env=ENV)
    for words in ("status run", "report run --no-figures", "export run out"):
        lab.evenstep(words)
    assert "OPENAI_API_KEY, which is not set" in lab.refused("eval run")
    other = {"OPENAI_API_KEY": SECRET + "2"}
    assert "OPENAI_API_KEY has changed" in lab.refused("run", command, "run_dir=run", env=other)
    assert_nowhere(SECRET, lab.path.parent)


def test_a_search_from_files_keeps_its_secret_also_when_the_code_quotes_it(lab):
    expect(lab, f"Bearer {SECRET}")
    lab.write("conf/experiment/x.yaml", "model:\n  header: Bearer ${oc.env:SERVICE}")
    lab.write("sweeps/s.yaml", "search: {trials: 2, space: {optimizer.lr: [0.1, 0.2]}}")
    lab.evenstep("run +experiment=x +sweep=s", RUN, env={"SERVICE": SECRET})
    assert set(lab.statuses()) == {"finished"}
    expect(lab, "another")
    failed = lab.train("+experiment=x", RUN, env={"SERVICE": SECRET}, code=1)
    assert "Bearer *** is refused" in failed.log
    assert_nowhere(SECRET, lab.path.parent)


def test_a_slurm_job_takes_the_secret_from_its_environment(lab, cluster):
    expect(lab, SECRET)
    lab.evenstep(
        f"run {RUN} +model.api_key={REFERENCE} hardware=slurm_cpu hardware.wait=true", env=ENV
    )
    assert lab.statuses() == ["finished"]
    assert_nowhere(SECRET, lab.path.parent)


@pytest.mark.parametrize(
    ("variable", "value", "written", "given"),
    [
        ("MY_TOKEN", SECRET, "{a:[1,{b:'x ${oc.env:MY_TOKEN} y'}]}", {"a": [1, {"b": "x @ y"}]}),
        ("X", SECRET, "{password:${oc.env:X},b:${.password}}", {"password": "@", "b": "@"}),
        ("X", "k9z", "{apiKey:${oc.env:X}}", {"apiKey": "@"}),
        ("X", TOKEN, "${oc.env:X}", "@"),
        ("X", SECRET, "db://me:${oc.env:X}@host/db", f"db://me:{SECRET}" + "\0host/db"),
        ("DATABASE_URL", f"db://me:{SECRET}@host", "${oc.env:DATABASE_URL}", "@"),
        ("PGPASSWORD", "a\\b${c}'", "{_target_:builtins.str,_args_:[${oc.env:PGPASSWORD}]}", "@"),
        (
            "A_SECRET",
            SECRET,
            r"'\${oc.env:A_SECRET} \\${oc.env:A_SECRET}'",
            r"${oc.env:A_SECRET} \@",
        ),
    ],
)
def test_a_secret_anywhere_in_an_argument(monkeypatch, variable, value, written, given):
    def filled(node):
        if isinstance(node, str):
            return node.replace("@", value).replace("\0", "@")
        if isinstance(node, dict):
            return {key: filled(item) for key, item in node.items()}
        return [filled(item) for item in node] if isinstance(node, list) else node

    monkeypatch.setenv(variable, value)
    job = job_of(f"+model.option={written}")
    assert not job.objections
    assert value.encode() not in pickle.dumps(job)
    assert bind("model", job.settings.model)() == {"option": filled(given)}


def test_other_variables_are_stored_as_their_values(monkeypatch):
    values = {"SEED": "1", "DATA": "/data", "SORT_KEY": "length", "PAD_TOKEN": "<pad>"}
    values |= {"REVISION": made_up("commit", 40), "MAX_TOKENS": "12", "USE_AUTH_TOKEN": "true"}
    for name, value in (values | ENV).items():
        monkeypatch.setenv(name, value)
    overrides = [f"+model.{name.lower()}=${{oc.env:{name}}}" for name in values]
    job = job_of(*overrides, "seed=${oc.env:SEED}", f"+model.api_key={REFERENCE}")
    assert (job.settings.seed, job.objections) == (1, ())
    expected = {name.lower(): value for name, value in values.items()}
    assert job.settings.model.arguments == expected | {"api_key": REFERENCE}


@pytest.mark.parametrize(
    "override",
    [
        f"+model.token={TOKEN}",
        f"+model.a={{b:[x,'use {TOKEN} here']}}",
        f"+model.x=sk-proj-{made_up('a')}",
        f"+model.x=AKIA{made_up('a', 16).upper()}",
        f"+model.x=Bearer {made_up('a')}",
        f"+model.key={made_up('a')}",
        f"+model.x={SECRET}{SECRET}",
        f"+model.x=${{oc.env:HOME,{TOKEN}}}",
        "+model.x=${oc.decode:${oc.env:MY_API_KEY}}",
        f"+model.token=my_app_{made_up('a', 16)}",
        f"+model.bot_token={'-'.join(made_up(str(n), n) for n in (8, 4, 4, 4, 12))}",
        f"+model.api_key={int(made_up('a', 15), 16)}",
        "+model.password=hunter2",
        "+data.db={password:123456}",
        "+model.client_secret=hunter2",
        "+model.x='host=db password=hunter2'",
        "wandb.name=${oc.env:MY_API_KEY}",
        f"wandb.tags=[{TOKEN}]",
    ],
)
def test_a_secret_that_would_be_recorded_is_objected_to(monkeypatch, override):
    monkeypatch.setenv("MY_API_KEY", "9" * 20 if "decode" in override else SECRET * 2)
    (message,) = job_of(override).objections
    assert override.lstrip("+").partition("=")[0] in message
    assert "no credentials" in message


def test_ordinary_arguments_are_no_secrets():
    arguments = (
        "pad_token=<pad> eos_token=<|end_of_text_1|> token=true tokenizer=org/t5-base-tokenizer-v2 "
        "max_tokens=512 key=validation_accuracy_top5 sort_key=length token=[MASK] token=hello "
        "secret=binary api_key=EMPTY api_key=null api_key_env=MY_API_KEY private_key=~/.ssh/id "
        "password=false password_file=pw.txt x=hf_hub_download x=task-classification_of_everything "
        f"x=sk-learn-random-forest-baseline revision={made_up('a', 40)} cache_key={made_up('a')} "
        "auth=basic mask_token_id=103 x=${train.batch_size} mask_token=extra_token_12345 "
        "pooling_token=last_non_padding_token new_token=sks_dog_v2_photo token=extra_id_0001 "
        "token=lastNonPaddingToken num_passwords=1000 secret_key=42"
    )
    for argument in (*arguments.split(), "prompt=Say the password: please", "x=Basic arithmetic"):
        assert not job_of(f"+model.{argument}").objections, argument


@pytest.mark.parametrize("key", ["hub.token", "seed", "+model.token", "+model.token=[1"])
def test_no_error_shows_a_token(lab, key):
    assert TOKEN[:12] not in lab.refused("run +experiment=digits", f"{key}={TOKEN}")


def test_a_token_is_refused_and_a_run_that_holds_one_goes_on_without_spreading_it(lab):
    def as_the_release():
        credentials.objections = lambda *_: ()

    expect(lab, TOKEN)
    command = f"{RUN} +model.token={TOKEN}"
    for words in ("run", "plan", "run -m seed=0,1"):
        assert "'+model.token=${oc.env:NAME}'" in lab.refused(words, command)
    lab.train(command, "train.stop_after=1", before=as_the_release)
    run = lab.train(command, "wandb=offline")
    assert [leg["first_step"] for leg in run.result["legs"]] == [0, 1]
    for words in ("eval run", "status run", "report run --no-figures --out x/a", "export run x/b"):
        lab.evenstep(words)
    lab.train(RUN, "+model.token=${oc.env:HF_TOKEN}", env={"HF_TOKEN": TOKEN})
    assert "already finished" in lab.last.text
    assert_nowhere(TOKEN, lab.path / "x", run.path / "wandb", lab.path.parent / "output")


def test_a_run_that_stored_a_variables_value_keeps_its_id(lab):
    def as_the_release():
        credentials.secret_variables = lambda *_: {}

    expect(lab, SECRET)
    command = f"{RUN} +model.phrase={REFERENCE}"
    assert lab.train(command, env=ENV, before=as_the_release).config["model"]["phrase"] == SECRET
    lab.train(command, env=ENV)
    assert "already finished" in lab.last.text
    for words in ("eval run", "report run --no-figures --out x/a", "export run x/b"):
        lab.evenstep(words)
    assert_nowhere(SECRET, lab.path / "x", lab.path.parent / "output")


def test_a_missing_variable_is_named():
    with pytest.raises(UsageError, match="NOT_SET_KEY"):
        job_of("+model.api_key=${oc.env:NOT_SET_KEY}")
