"""accrual.hf.Trainer, beside transformers' own."""

import copy

import datasets
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import accrual
import accrual.hf
from tests.harness import lines_of, summary
from tests.plain_job import share_of_distance


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **still))


def texts(count=32):
    random = np.random.default_rng(0)
    rows = [random.integers(1, 20, random.integers(2, 12)).tolist() for _ in range(count)]
    return datasets.Dataset.from_dict({"input_ids": rows, "unused": ["text"] * count})


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}


def trainer(kind, folder, model, data=None, extra=None, **arguments):
    usual = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "num_train_epochs": 2}
    usual |= {"train_sampling_strategy": "sequential", "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(str(folder), **usual | arguments)
    return kind(model, args, pad, texts() if data is None else data, **extra or {})


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 2, "warmup_steps": 2, "weight_decay": 0.1},
        {"max_steps": 11, "lr_scheduler_type": "cosine", "max_grad_norm": 0.1, "optim": "sgd"},
        {"num_train_epochs": 1.5, "label_smoothing_factor": 0.1, "gradient_checkpointing": True},
    ],
)
def test_it_equals_the_trainer_of_transformers(tmp_path, arguments):
    ours, theirs, initial = language_model(), language_model(), language_model()
    expected = trainer(transformers.Trainer, tmp_path / "theirs", theirs, **arguments).train()
    result = trainer(accrual.hf.Trainer, tmp_path / "ours", ours, **arguments).train()
    assert result.global_step == expected.global_step
    assert share_of_distance(ours.state_dict(), theirs.state_dict(), initial.state_dict()) < 1e-3


def test_it_validates_stops_early_and_ends_with_the_best(tmp_path):
    seen = []

    def compute_metrics(prediction):
        seen.append(prediction)
        guesses, labels = prediction
        return {"right": (guesses[:, :-1] == labels[:, 1:]).mean(), "made_up": -abs(len(seen) - 2)}

    extra = {
        "eval_dataset": texts(10),
        "compute_metrics": compute_metrics,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        "callbacks": [transformers.EarlyStoppingCallback(2)],
        "slots": 2,
    }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_made_up"}
    every = {"eval_strategy": "epoch", "save_strategy": "epoch", "per_device_eval_batch_size": 2}
    model = language_model()
    ours = trainer(
        accrual.hf.Trainer, tmp_path, model, extra=extra, num_train_epochs=9, **best, **every
    )
    assert ours.train().global_step == 4 * 4
    assert summary(tmp_path / "run")["best_epoch"] == 2
    # The inherited method, on the weights that the job has ended with.
    metrics = ours.evaluate()
    np.testing.assert_array_equal(seen[1].predictions, seen[-1].predictions)
    np.testing.assert_array_equal(seen[1].label_ids, seen[-1].label_ids)
    second = lines_of(tmp_path / "run", "epoch")[1]
    assert second["validation_metrics"]["right"] == pytest.approx(metrics["eval_right"])
    at_once = trainer(transformers.Trainer, tmp_path, model, per_device_eval_batch_size=10)
    assert second["validation_loss"] == pytest.approx(at_once.evaluate(texts(10))["eval_loss"])


def test_peft_trains_and_saves_only_its_adapter(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    model = peft.get_peft_model(language_model(), config)
    before = copy.deepcopy(peft.get_peft_model_state_dict(model))
    ours = trainer(accrual.hf.Trainer, tmp_path, model, bf16=True, use_cpu=True)
    ours.train()
    ours.save_model()
    trained = safetensors.torch.load_file(tmp_path / "run/trained.safetensors")
    assert len(trained) == len(before) == 2
    loaded = peft.get_peft_model_state_dict(
        peft.PeftModel.from_pretrained(language_model(), tmp_path)
    )
    torch.testing.assert_close(loaded, peft.get_peft_model_state_dict(model), rtol=0, atol=0)
    assert not any(loaded[name].equal(before[name]) for name in before)


def test_a_streaming_data_set_becomes_a_stream(tmp_path):
    rows = texts().to_iterable_dataset(num_shards=4)
    ours = trainer(accrual.hf.Trainer, tmp_path, language_model(), rows, {"slots": 2}, max_steps=6)
    assert ours.train().global_step == 6
    assert (summary(tmp_path / "run")["examples"], summary(tmp_path / "run")["epochs"]) == (48, 1)


class OwnLoader(accrual.hf.Trainer):
    def get_train_dataloader(self):
        sampler = torch.utils.data.SubsetRandomSampler(range(6))
        loader = torch.utils.data.DataLoader(self.train_dataset, 2, sampler=sampler, collate_fn=pad)
        return self.accelerator.prepare(loader)


def test_a_subclass_keeps_its_own_loader(tmp_path):
    assert trainer(OwnLoader, tmp_path, language_model()).train().global_step == 2 * 3


class OwnStep(accrual.hf.Trainer):
    def training_step(self, *_):
        raise AssertionError


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha=5"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"average_tokens_across_devices": False}, "average_tokens_across_devices"),
        ({"report_to": "wandb"}, "wandb"),
        ({"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        ({"optim": "adafactor"}, "Adafactor"),
        ({"extra": {"callbacks": [type("Mine", (transformers.TrainerCallback,), {})]}}, "Mine"),
        ({"kind": OwnStep}, "training_step"),
        ({"data": texts().to_iterable_dataset(4).skip(3), "max_steps": 2}, "skip"),
        ({"data": texts().to_iterable_dataset(), "max_steps": 2, "extra": {"slots": 2}}, "1 shard"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(tmp_path, options, name):
    usual = {"kind": accrual.hf.Trainer, "folder": tmp_path, "model": language_model()}
    with pytest.raises(accrual.UsageError, match=name):
        trainer(**usual | options).train()
