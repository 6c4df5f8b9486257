"""Child processes that start with their imports done, which are most of a short run's time."""

import multiprocessing
import os
import sys
import threading

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "jaxfid.cli.entry",
        "jaxfid.cli.commands",
        "jaxfid.engine.engine",
        "jaxfid.models.loading",
        "jaxfid.scorers.local.scorer",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.configuration_llama",
    ]
)


class Fork:
    """Like the `Popen` of `python -c script`, with both of its streams in `stdout`."""

    def __init__(self, script, arguments, cwd, env):
        reading, writing = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(
            target=_run, args=(script, arguments, cwd, env, writing), daemon=True
        )
        with reading, writing:
            self._process.start()
            self.stdout = os.fdopen(os.dup(reading.fileno()))

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self, timeout=600):
        watchdog = threading.Timer(timeout, self.kill)
        watchdog.start()
        with self.stdout:
            text = self.stdout.read()
        self._process.join()
        watchdog.cancel()
        return text, None


def _run(script, arguments, cwd, env, output):
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["-c", *arguments]
    exec(script, {"__name__": "__main__"})
