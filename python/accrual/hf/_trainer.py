"""Transformers' Trainer, with its training loop replaced by a job."""

import inspect
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer_utils import EvalPrediction, TrainOutput, align_special_tokens

import accrual
from accrual._loader import batching_of
from accrual._settings import default_slots, names_server
from accrual.errors import UsageError
from accrual.hf._arguments import job_keys, unfit_arguments, unfit_callbacks
from accrual.hf._devices import hide_local_rank, use_one_device
from accrual.hf._predictions import as_arrays, as_tuples
from accrual.hf._streams import as_stream, check_shards

# At import, which comes before the script builds its TrainingArguments.
_RANK = hide_local_rank()
_IGNORED_LABEL = -100
# The loop calls none of these, so a subclass's own would have no effect.
_UNUSED_METHODS = ["training_step", "_inner_training_loop", "_save_checkpoint"]
_UNUSED_IN_VALIDATION = ["evaluate", "evaluation_loop"]


def _refuse(unfit: list[str]) -> None:
    if unfit:
        raise UsageError(f"accrual.hf.Trainer cannot honour {', '.join(unfit)}; remove that")


class Trainer(transformers.Trainer):
    """Takes the arguments of `transformers.Trainer`, and two more.

    Args:
        slots: In place of the number of devices: an update has this many batches, times
            `gradient_accumulation_steps`. By default the workers of `accrual train`, or 1 alone.
        join: Further arguments of `accrual.join`, such as {"ema": 0.999}.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        slots: int | None = None,
        join: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        arguments = given["args"] = given.get("args") or transformers.TrainingArguments()
        self._refuse_own(_UNUSED_METHODS)
        _refuse(unfit_arguments(arguments))
        use_one_device(arguments, _RANK)
        super().__init__(**given)
        self._slots, self._join = slots, dict(join or {})

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Works for the job until it has finished. A job always resumes from its own folder."""
        if resume_from_checkpoint not in (None, False, True):
            _refuse([f"resume_from_checkpoint={resume_from_checkpoint!r}"])
        _refuse([] if trial is None else ["a trial"])
        _refuse(unfit_callbacks(self.callback_handler.callbacks))
        self._prepare_model()
        loader = self._train_loader()
        options = self._job_options(loader) | self._validation(ignore_keys_for_eval)
        options |= {name: value for name, value in self._join.items() if name != "settings"}
        scaler = options["scaler"]
        with accrual.join(self.model, loader, **options) as job:
            for batch in job.batches():
                self.state.global_step = job.update
                terms, weight = self._count_terms(batch)
                inputs = self._prepare_inputs(batch)
                with self.compute_loss_context_manager():
                    loss = self.compute_loss(self.model, inputs, num_items_in_batch=terms)
                assert isinstance(loss, Tensor)
                (scaler.scale(loss) if scaler else loss).backward()
                job.step(loss, weight=weight)
        return self._report(job.summary)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every worker may call it, since each file appears at once and whole."""
        folder = Path(output_dir or self.args.output_dir or ".")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as draft:
            super().save_model(draft, _internal_call)
            for file in [path for path in Path(draft).rglob("*") if path.is_file()]:
                target = folder / file.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)

    def _refuse_own(self, methods: list[str]) -> None:
        own = [
            m
            for m in methods
            if getattr(type(self), m, 0) is not getattr(transformers.Trainer, m, 0)
        ]
        _refuse([f"a subclass's {name}" for name in own])

    def _prepare_model(self) -> None:
        model = self.model.train()
        tokenizers = transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin
        if isinstance(self.processing_class, tokenizers) and hasattr(model, "config"):
            align_special_tokens(model, self.processing_class)
        for name in "activation_checkpointing", "gradient_checkpointing":
            if getattr(self.args, name, None):
                settings = dict(getattr(self.args, f"{name}_kwargs", None) or {})
                own = {
                    key: settings.pop(key)
                    for key in ("every_n_layers", "offload")
                    if key in settings
                }
                getattr(model, f"{name}_enable")(**{f"{name}_kwargs": settings or None}, **own)
                break
        self.accelerator.prepare_model(model)  # Puts its forward pass under any autocast.

    def _like(self, prepared: DataLoader[Any], dataset: Any, size: int, **options: Any) -> Any:
        """A DataLoader as transformers has built it, without accelerate's division of the rows."""
        args = self.args
        return DataLoader(
            dataset,
            size,
            collate_fn=prepared.collate_fn,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            **options,
        )

    def _train_loader(self) -> Any:
        prepared = self.get_train_dataloader()
        if type(prepared) is DataLoader:  # A subclass's own.
            return prepared
        if isinstance(self.train_dataset, IterableDataset):
            size, drop_last = self.args.per_device_train_batch_size, self.args.dataloader_drop_last
            return self._like(prepared, as_stream(self.train_dataset), size, drop_last=drop_last)
        sampler, size, drop_last = batching_of(prepared)
        if isinstance(sampler, RandomSampler):  # accelerate puts a subclass in its place.
            sampler = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples)
        return self._like(prepared, prepared.dataset, size, sampler=sampler, drop_last=drop_last)

    def _job_options(self, loader: Any) -> dict[str, Any]:
        args = self.args
        devices = self._slots or default_slots()
        if devices is None and names_server(dict(os.environ)):
            raise UsageError("give the Trainer slots=, the most devices that the job should use")
        slots = (devices or 1) * args.gradient_accumulation_steps
        whole = args.max_steps <= 0 and float(args.num_train_epochs).is_integer()
        per_epoch = None
        if isinstance(loader.dataset, accrual.Stream):
            check_shards(loader.dataset, slots)
        if args.max_steps <= 0 or not isinstance(loader.dataset, IterableDataset):
            per_epoch = accrual.updates(loader, slots=slots)
        updates = args.max_steps
        if updates <= 0:
            updates = math.ceil(args.num_train_epochs * (per_epoch or 0))
        self.create_optimizer()
        self.create_scheduler(updates, self.optimizer)
        plateau = isinstance(self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        keys = job_keys(args, self.callback_handler.callbacks, updates, per_epoch)
        self.state.max_steps = updates
        return {
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "scheduler_metric": keys.get("best.metric") if plateau else None,
            "scaler": self.accelerator.scaler,
            "epochs": int(args.num_train_epochs) if whole else None,
            "max_updates": None if whole else updates,
            "slots": slots,
            "clip_norm": args.max_grad_norm or None,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "settings": keys | dict(self._join.get("settings", {})),
            "out": Path(args.output_dir or ".", "run"),
            "progress": False if args.disable_tqdm else None,
        }

    def _count_terms(self, batch: Any) -> tuple[Any, Any]:
        """What to tell `compute_loss`, and the number of terms that its loss is a mean of."""
        terms = self.get_batch_samples(iter([batch]), 1, self.args.device)[1]
        labels = batch.get("labels")
        if terms is None and isinstance(labels, Tensor) and not labels.is_floating_point():
            return None, (labels != _IGNORED_LABEL).sum()
        return terms, terms

    def _validation(self, ignore_keys: list[str] | None) -> dict[str, Any]:
        if self.args.eval_strategy == "no":
            return {}
        self._refuse_own(_UNUSED_IN_VALIDATION)
        _refuse(["a dict as eval_dataset"] if isinstance(self.eval_dataset, dict) else [])
        scores = self.compute_metrics is not None and not self.args.prediction_loss_only

        def validate(batch: Any) -> dict[str, Any]:
            weight = self._count_terms(batch)[1]
            loss, logits, labels = self.prediction_step(self.model, batch, not scores, ignore_keys)
            result = {"loss": loss} | ({} if weight is None else {"weight": weight})
            if scores and self.preprocess_logits_for_metrics:
                logits = self.preprocess_logits_for_metrics(logits, labels)  # type: ignore[arg-type]
            return result | ({"outputs": as_tuples((logits, labels))} if scores else {})

        def score(outputs: Any) -> dict[str, float]:
            assert self.compute_metrics is not None
            metrics = self.compute_metrics(EvalPrediction(*as_arrays(outputs)))
            return {name.removeprefix("eval_"): value for name, value in metrics.items()}

        prepared = self.get_eval_dataloader()
        loader = self._like(prepared, prepared.dataset, self.args.per_device_eval_batch_size)
        return {"validation": loader, "validate": validate, "score": score if scores else None}

    def _report(self, summary: dict[str, Any]) -> TrainOutput:
        self.state.global_step, self.state.epoch = summary["updates"], summary["epochs"]
        metrics = {
            "train_runtime": summary["training_seconds"],
            "train_samples_per_second": summary["examples_per_second"],
            "train_loss": summary["train_loss"],
            "epoch": summary["epochs"],
        }
        self.state.log_history.append(metrics | {"step": summary["updates"]})
        return TrainOutput(summary["updates"], summary["train_loss"], metrics)
