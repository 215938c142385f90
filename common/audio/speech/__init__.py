"""What is particular to speech: its pitch, its encoders and its vocoders."""
