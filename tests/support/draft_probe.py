"""A vLLM worker extension that saves the logits of every call of the draft."""

import os
from pathlib import Path

import torch


class DraftProbe:
    def init_worker_extension(self):
        load = self.model_runner.load_model

        def load_and_probe(*arguments, **options):
            load(*arguments, **options)
            if self.rank == 0:
                _probe(self.model_runner.speculator.model, Path(os.environ["DRAFT_LOGITS"]))

        self.model_runner.load_model = load_and_probe


def _probe(draft, path):
    compute, seen = draft.compute_logits, []

    def compute_and_save(*arguments, **options):
        logits = compute(*arguments, **options)
        seen.append(logits.float().clone())
        torch.save(seen, path)
        return logits

    draft.compute_logits = compute_and_save
