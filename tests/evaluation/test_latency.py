import sonant
from sonant.evaluation.latency import WordEmissionTimes


def test_a_word_appears_when_it_comes_to_stay():
    emitted = WordEmissionTimes()
    for time, text in enumerate(["go", "no", "go to", "go two", "go two go"]):
        words = tuple(sonant.Word(word, 0, 0, 1) for word in text.split())
        emitted.update(sonant.LiveTranscript(words, time, is_final=time == 4))
    assert emitted.times == [2, 3, 4]
