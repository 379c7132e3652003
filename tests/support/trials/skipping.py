"""Trials whose data skips by `get_initial_batch()`, as Determined asks of it."""

from torch.utils import data
from unlisted import Small, waves

from trialog.pytorch import samplers


class Chained(Small):
    def first(self):
        return self.context.get_initial_batch()

    def build_training_data_loader(self):
        ranks = self.context.distributed
        order = samplers.ReproducibleShuffleSampler(range(24), self.context.get_trial_seed())
        order = samplers.DistributedSampler(samplers.RepeatSampler(order), ranks.size, ranks.rank)
        batches = samplers.SkipBatchSampler(data.BatchSampler(order, 4, False), self.first())
        return data.DataLoader(waves(), batch_sampler=batches)


class Remembers(Chained):
    def build(self):
        self.skip = self.context.get_initial_batch()

    def first(self):
        return self.skip
