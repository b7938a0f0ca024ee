"""The CTC, RNN-T and ASG losses."""
