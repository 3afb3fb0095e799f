"""`optracker dry-run`, and the dry run of a job of the configs."""

import pytest

from optracker import OpTrackerError, load_trace, predict
from optracker.cli import main
from optracker.integrations.scripts.dry import DryJob

pytestmark = pytest.mark.slow

SMALL = ["model=gpt", "model.layers=1"]


def traced(*overrides, **arguments):
    return DryJob.of_configs([*SMALL, *overrides], None, **arguments).trace()[0]


def time_of_the_rest_ms(prediction):
    """The time without the two operators in which real autocast casts and the what-if does not."""
    casting = ("aten::cross_entropy_loss", "AddBackward0")
    return sum(op.run_time_ms for op in prediction.operations if op.name not in casting)


def test_a_model_far_too_large_is_traced_saved_and_logged(tmp_path, capsys):
    mlflow = pytest.importorskip("mlflow")
    gpus = ["optracker.device=H100", "optracker.targets=[]", "largest_batch=true"]

    status = main(["dry-run", *SMALL, "model.width=65536", "optracker.output_dir=out", *gpus])

    assert status == 0
    assert "dry run" in capsys.readouterr().out
    trace = load_trace(tmp_path / "out" / "trace.json.gz")
    assert predict(trace, "H100").fits is False
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([found.experiment_id for found in client.search_experiments()])
    assert run.info.run_name == "GPT (dry run)"
    assert run.data.metrics["step_ms/H100-SXM"] == pytest.approx(predict(trace, "H100").run_time_ms)
    assert run.data.metrics["largest_batch/H100-SXM"] == 0
    assert run.data.params["config/model/width"] == "65536"
    assert run.data.params["config/trainer/max_steps"] == "10"


def test_the_trainers_arguments_shape_the_step():
    plain = traced()
    shaped = traced("trainer.accumulate_grad_batches=3", "+trainer.gradient_clip_val=1")

    def calls(trace, word):
        return sum(word in op.name for op in trace.operations)

    assert calls(shaped, "aten::linear") == calls(plain, "aten::linear")
    assert calls(shaped, "vector_norm") > calls(plain, "vector_norm") == 0
    assert (shaped.facts.what_ifs, shaped.facts.planned_steps) == ({"accumulation": 3}, 10)
    assert predict(shaped, "T4").samples_per_step == 3 * predict(plain, "T4").samples_per_step


def test_the_trainers_devices_strategy_and_epochs_are_the_jobs():
    facts = traced("trainer.devices=8", "trainer.strategy=fsdp", "trainer.max_epochs=3").facts

    assert (facts.world_size, facts.strategy) == (8, "fsdp")
    assert facts.planned_steps == 3 * 13  # of an epoch's 100 batches


@pytest.mark.parametrize("size", [10**9, 10**21])
def test_a_batch_that_is_too_large_is_refused(size):
    with pytest.raises(OpTrackerError, match="samples is too large"):
        traced(f"model.batch_size={size}")


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_the_trainers_precision_is_what_is_predicted(precision):
    configured = predict(traced(f"trainer.precision={precision}"), "H100")
    what_if = predict(traced(), "H100", precision=precision)

    assert configured.options.precision == precision
    assert configured.device_time_ms == pytest.approx(what_if.device_time_ms, rel=0.03)
    assert time_of_the_rest_ms(configured) == pytest.approx(time_of_the_rest_ms(what_if), rel=0.01)


def test_the_runs_length_follows_its_epochs():
    facts = traced("trainer.max_epochs=3", "+trainer.limit_train_batches=4").facts

    assert (facts.batch_size, facts.planned_steps, facts.steps_follow_epochs) == (8, 12, True)


def test_predict_is_traced_on_the_training_batches():
    trace = traced(stage="predict")

    assert {op.phase for op in trace.operations} == {"forward"}
    assert (trace.facts.batch_size, trace.facts.planned_steps) == (8, None)


@pytest.mark.parametrize(
    "override",
    [
        "trainer.precision=fp17",
        "trainer.accumulate_grad_batches=0",
        "trainer.accumulate_grad_batches=two",
        "trainer.accumulate_grad_batches=1000000",
        "trainer.max_steps=many",
        "+trainer.gradient_clip_val=big",
        "+trainer.acumulate_grad_batches=2",
    ],
)
def test_a_wrong_trainer_argument_is_named(override):
    with pytest.raises(OpTrackerError, match=override.partition(".")[2].partition("=")[0]):
        traced(override)
