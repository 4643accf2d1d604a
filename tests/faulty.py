"""Devices whose kernels go wrong, with a cache in which no kernel has passed its check."""

import shutil

from gsparse.core.cache import cache_folder


def flushes_subnormals(source):
    """The bitmap decoder's counts are subnormal numbers, and such a GPU would take them for zeros."""
    return source.replace("{before[quad], 0, after[quad], 0}", "{0, 0, 0, 0}")


def does_nothing(source):
    return None


class Faults:
    """Notes the source of each launch, and applies a fault to the kernels whose source holds a given text.

    A fault turns a source into the one that really runs, or into None.
    """

    def __init__(self, device, monkeypatch, folder):
        self.cache, self.launched = folder, []
        self._fault, self._where, launcher = None, "", type(device).launcher
        compiled = cache_folder("kernels")
        folder.mkdir()
        (folder / "kernels").symlink_to(compiled)
        monkeypatch.setenv("GSPARSE_CACHE", str(folder))

        def faulty_launcher(own, source, shape):
            def launch(parameters, stream):
                self.launched.append(source)
                text = self._fault(source) if self._fault and self._where in source else source
                if text is not None:
                    launcher(own, text, shape)(parameters, stream)

            return launch

        monkeypatch.setattr(type(device), "launcher", faulty_launcher)

    def set(self, fault, where=""):
        """All earlier passes are forgotten, as on another GPU."""
        self._fault, self._where = fault, where
        shutil.rmtree(self.cache / "checks", ignore_errors=True)
