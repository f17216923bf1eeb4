"""What becomes of each of the TrainingArguments."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from transformers import EarlyStoppingCallback, TrainingArguments

# Those that the Trainer follows, itself or through the methods that it inherits.
_HONOURED = """
    output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate
    lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio optim optim_args weight_decay
    adam_beta1 adam_beta2 adam_epsilon gradient_accumulation_steps max_grad_norm
    label_smoothing_factor bf16 fp16 tf32 activation_checkpointing activation_checkpointing_kwargs
    gradient_checkpointing gradient_checkpointing_kwargs use_cache disable_tqdm run_name log_level
    eval_strategy eval_steps per_device_eval_batch_size prediction_loss_only save_strategy
    save_steps save_total_limit load_best_model_at_end metric_for_best_model greater_is_better
    seed data_seed use_cpu dataloader_drop_last dataloader_num_workers dataloader_pin_memory
    dataloader_prefetch_factor dataloader_multiprocessing_context remove_unused_columns
    label_names train_sampling_strategy
"""
# Those that change no result, and ask for what Accrual does in its own way or has no need of.
_MOOT = """
    logging_strategy logging_steps logging_first_step logging_dir logging_nan_inf_filter
    log_on_each_node log_level_replica save_only_model save_on_each_node enable_jit_checkpoint
    eval_accumulation_steps torch_empty_cache_steps full_determinism dataloader_persistent_workers
    dataloader_in_order skip_memory_metrics do_train do_eval do_predict local_rank ddp_timeout
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_static_graph accelerator_config fsdp_config
    hub_token hub_private_repo hub_model_id hub_revision resume_from_checkpoint
"""
# Those that transformers adds by itself, for what the job and its server do too.
_OWN_CALLBACKS = [
    "DefaultFlowCallback",
    "PrinterCallback",
    "ProgressCallback",
    "NotebookProgressCallback",
    "TensorBoardCallback",
    "JITCheckpointCallback",
]


def _unfit(args: TrainingArguments) -> Iterator[str]:
    known = {*_HONOURED.split(), *_MOOT.split()}
    for field in dataclasses.fields(TrainingArguments):
        value = getattr(args, field.name)
        if field.name == "report_to":  # The servers write TensorBoard's files.
            value = [name for name in value or [] if name not in ("none", "tensorboard")]
        # Empty values of other types stand for the default too.
        changed = value != field.default and (value or field.default is True)
        if field.init and field.name not in known and changed:
            yield f"{field.name}={value!r}"
    if getattr(args, "train_sampling_strategy", "random") not in ("random", "sequential"):
        yield f"train_sampling_strategy={args.train_sampling_strategy!r}"
    if getattr(args.accelerator_config, "split_batches", False):
        yield "split_batches"
    if args.world_size > 1:
        yield "a launcher such as torchrun or accelerate"


def unfit_arguments(args: TrainingArguments) -> list[str]:
    """The names of those that cannot be honoured."""
    return list(_unfit(args))


def unfit_callbacks(callbacks: list[Any]) -> list[str]:
    """A worker sees only some of the steps, and some twice, so none is called in training."""
    unfit = []
    for callback in callbacks:
        name = type(callback).__name__
        if type(callback) is EarlyStoppingCallback:
            unfit += ["early_stopping_threshold"] if callback.early_stopping_threshold else []
        elif name not in _OWN_CALLBACKS or not type(callback).__module__.startswith(
            "transformers."
        ):
            unfit.append(f"the callback {name}")
    return unfit


def _steps(value: float | None, total: int) -> int | None:
    """A fraction is one of all updates."""
    return max(1, -int(-value * total // 1)) if value and value < 1 else int(value or 0) or None


def job_keys(
    args: TrainingArguments, callbacks: list[Any], updates: int, per_epoch: int | None
) -> dict[str, Any]:
    """Those beside the optimizer's and the loader's."""
    keys: dict[str, Any] = {"checkpoint.keep": args.save_total_limit or None}
    if args.run_name and args.run_name != args.output_dir:
        keys["name"] = args.run_name.replace("/", "-")
    if args.save_strategy in ("steps", "epoch"):
        by_steps = args.save_strategy == "steps"
        keys["checkpoint.every_rounds"] = (
            _steps(args.save_steps, updates) if by_steps else per_epoch
        )
        keys["checkpoint.every_seconds"] = 30
    if args.eval_strategy == "steps":
        keys["training.validate_every"] = _steps(args.eval_steps, updates)
    if args.eval_strategy != "no":
        keys["best.metric"] = (args.metric_for_best_model or "loss").removeprefix("eval_")
        keys["best.mode"] = "max" if args.greater_is_better else "min"
        keys["best.restore"] = args.load_best_model_at_end or None
    for callback in callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            keys["best.patience"] = callback.early_stopping_patience
    return keys
