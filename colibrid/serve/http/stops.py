"""Stop strings, found in a stream of text however it is cut."""

from collections.abc import Sequence

from colibrid.families.syntax import started_length


class StopMatcher:
    """Holds back text that may be the start of a stop string. The one that ends first wins, and then the longest."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if self.matched:
            return ""
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        certain = len(text) - max((started_length(text, stop) for stop in self._stops), default=0)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
