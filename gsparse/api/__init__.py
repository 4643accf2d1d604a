"""The public interface. Input is checked here, and nowhere below."""
