"""Times an engine's back ends beside ours, and a whole engine without us and with us."""
