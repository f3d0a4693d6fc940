"""A real sshd on loopback, with keys and configuration of its own. Its host is called `worker`."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support.supervisor.harness import free_port, is_open, until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


class Sshd:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-qN", "", "-ted25519", "-f", folder / key], check=True)
        (folder / "known").write_text(f"worker {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPermitUserRC no\n"
            "AuthenticationMethods publickey\nDisableForwarding yes\n"
            f"SetEnv HOME={folder} XDG_STATE_HOME={folder} PATH={folder}/bin:/usr/bin:/bin\n"
        )
        (folder / "ssh_config").write_text(
            f"HostName 127.0.0.1\nPort {self.port}\nHostKeyAlias worker\nIdentitiesOnly yes\n"
            f"IdentityFile {folder}/user\nIdentityAgent none\nUserKnownHostsFile {folder}/known\n"
            "GlobalKnownHostsFile none\n"
        )
        self.ssh = shlex.join(["ssh", "-F", str(folder / "ssh_config")])

    def __enter__(self):
        return self

    def start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd needs it for its chroot
        log = self.folder / "log"
        self.process = subprocess.Popen([SSHD, "-D", "-f", self.folder / "sshd_config", "-E", log])
        until(lambda: is_open(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def __exit__(self, *_):
        if self.process:
            self.process.terminate()
            self.process.wait()
