"""A progress bar on stderr, which appears only once the work has turned out to be long."""

from collections.abc import Callable

from tqdm import tqdm

Report = Callable[[float], None]  # takes the fraction of a search that is done

_PATIENCE, _PAUSE = 3.0, 1.0  # seconds
_LAYOUT = "[ASP] permutation search [{bar:20}] {percentage:3.0f}% {elapsed_s:.0f} s {desc}"


class Progress(tqdm):
    """A context manager. The work comes in parts, and each part reports the fraction of itself that is done."""

    monitor_interval = 0  # or tqdm would leave a thread running in the caller's process

    def __init__(self, is_enabled: bool) -> None:
        super().__init__(
            total=100, disable=not is_enabled, delay=_PATIENCE, mininterval=_PAUSE, miniters=0, bar_format=_LAYOUT
        )
        self._done, self._share = 0.0, 1.0

    def begin_part(self, done: float, share: float, label: str) -> None:
        self._done, self._share = done, share
        self.set_description_str(label, refresh=False)

    def __call__(self, fraction: float) -> None:
        self.update(round(100 * (self._done + self._share * fraction)) - self.n)

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            self.begin_part(0.0, 1.0, "")
            self(1.0)
        self.close()
