"""Stands in place of `accrual.join`: one plain PyTorch process, on the batches that a job had."""

import collections
import copy

import torch

import accrual


def recording(monkeypatch):
    """Returns a dict that will hold the batches of each update of this process's job."""
    updates, batches = collections.defaultdict(list), accrual.Job.batches

    def record(job):
        for batch in batches(job):
            updates[job.update].append(copy.deepcopy(batch))
            yield batch

    monkeypatch.setattr(accrual.Job, "batches", record)
    return updates


class PlainJob:
    """`weigh` gives the terms that a batch's loss is a mean of."""

    def __init__(self, updates, weigh):
        self._updates, self._weigh = updates, weigh
        self.summary = collections.defaultdict(int)

    def join(self, model, _, optimizer, scheduler, clip_norm=None, ema=None, **__):
        self.model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._clip_norm, self._decay = clip_norm, ema
        self.initial, self.average = (copy.deepcopy(model.state_dict()) for _ in range(2))
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def step(self, loss, weight=None):
        pass

    def log(self, **_):
        pass

    def batches(self):
        trained = [each for each in self.model.parameters() if each.requires_grad]
        for update, batches in self._updates.items():
            self.update = update
            before = [buffer.clone() for buffer in self.model.buffers()]
            gradients, buffers = [], []
            for batch in batches:
                self.model.zero_grad()
                for buffer, value in zip(self.model.buffers(), before, strict=True):
                    buffer.copy_(value)
                share = self._weigh(batch) / sum(map(self._weigh, batches))
                yield batch
                gradients.append([share * each.grad for each in trained])
                buffers.append([buffer.clone() for buffer in self.model.buffers()])
            for parameter, *parts in zip(trained, *gradients, strict=True):
                parameter.grad = sum(parts)
            for buffer, *parts in zip(self.model.buffers(), *buffers, strict=True):
                buffer.copy_(sum(parts) / len(parts))
            if self._clip_norm:
                torch.nn.utils.clip_grad_norm_(trained, self._clip_norm)
            self._optimizer.step()
            self._scheduler.step()
            for name, value in self.model.state_dict().items():
                if self._decay and value.is_floating_point():
                    self.average[name].lerp_(value, 1 - self._decay)


def share_of_distance(found, expected, initial):
    """How far `found` lies from `expected`, as a share of the way that this has come."""
    names = [name for name, value in expected.items() if value.is_floating_point()]

    def distance(other):
        return sum((expected[n] - other[n]).double().square().sum() for n in names).sqrt().item()

    return distance(found) / distance(initial)
