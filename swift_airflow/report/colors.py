"""The colors of charts and pages. Red is reserved for failures, and amber for moved features."""

FOREGROUND = "#1c2430"
MUTED = "#5b6675"
GRAY = "#aab3c0"
GRID = "#dde2e9"
TRACK = "#eef1f5"
BAND = "#e9f4ec"
GREEN = "#267a49"
BLUE = "#2f6fd0"
PALE_BLUE = "#c9daf4"
AMBER = "#a86500"
YELLOW = "#eeb544"
RED = "#cf2f3c"
DEEP_RED = "#8c1420"
VIOLET = "#7a56c2"

# Charts use the light colors, so that a saved one needs no CSS. A dark page overrides them.
DARK_THEME = {
    FOREGROUND: "#e6eaf0",
    MUTED: "#a3adbb",
    GRAY: "#667182",
    GRID: "#343d4b",
    TRACK: "#28303c",
    BAND: "#1d3329",
    GREEN: "#5fc58a",
    BLUE: "#6ea4f5",
    PALE_BLUE: "#2f4770",
    AMBER: "#eeb544",
    YELLOW: "#d9a23a",
    RED: "#f2707a",
    DEEP_RED: "#ff3347",
    VIOLET: "#b49af0",
}
STATUS_COLORS = {
    "ok": BLUE,
    "drift": RED,
    "degraded": RED,
    "insufficient_data": VIOLET,
    "missing": GRAY,
}
