from tests.torch.conftest import seeded, untimed

__all__ = ["seeded", "untimed"]
