"""A worker extension that spoils a running server's shards, and mends them."""

import re


class ShardFaults:
    def plant(self, fault):
        self._saved = []
        for name, parameter in self.get_model().named_parameters():
            if fault == "sinks" and name.endswith("attn_sink"):  # shifted by one output group
                self._saved.append((parameter, parameter.data.clone()))
                parameter.data[:24] = parameter.data[:24].roll(8)
            elif fault == "experts" and self.rank == 1 and re.search(r"experts\.w2_weight$", name):
                self._saved.append((parameter, parameter.data.clone()))
                parameter.data[..., :64] = 0  # one block of 128 packed columns, of 2048
        return len(self._saved)

    def mend(self):
        for parameter, values in self._saved:
            parameter.data.copy_(values)
