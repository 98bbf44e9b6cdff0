"""One file for each step that can be fused. It reads the step's settings, draws what that would, and applies it."""
