"""Writing transcripts and alignments as text, subtitles, annotations or clips."""
