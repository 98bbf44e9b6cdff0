"""One file for each step that can be fused. It reads the settings of the step, and draws what the step would."""
