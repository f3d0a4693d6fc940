import signal

import pytest

from vllm_ds4_overlay.cli.running import unwind_on_signals


def test_a_long_command_unwinds_on_sigterm_and_outlasts_a_hang_up_under_nohup():
    before = {stop: signal.getsignal(stop) for stop in (signal.SIGTERM, signal.SIGHUP)}
    try:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        unwind_on_signals()
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        with pytest.raises(SystemExit, match="143"):
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
