"""A policy that is inferred from a text changes no word of it that is spelt correctly."""

import random
import shlex
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sonant.text.normalizer import TextPolicy
from sonant.text.orthography import infer_policy, policy_for_vocabulary
from sonant.text.spelling_report import SpellingReport
from sonant.text.tokenizer import CharTokenizer, TextProcessor, tokenize_transcript

# Each corpus has a transcript on each line, and after `>>` its words, unless they are the same.
CORPORA = {
    "glottal stops at both edges": """
        'ala tesi muna'
        'ofa 'ine ta'u lo'
        ne' 'uli sa' mo
    """,
    "the same, curled by a word processor": """
        ‘ala tesi muna’ >> 'ala tesi muna'
        ‘ofa ‘ine ta’u lo’ >> 'ofa 'ine ta'u lo'
        ne’ ’uli sa’ mo >> ne' 'uli sa' mo
    """,
    "one line of glottal stops": "'iwa lo ka'",
    "glottalised consonants": """
        'ma̱kwa̱la gax̱'
        'mi 'nala
        'nika la t̓łik'
    """,
    "Mayan, with quotation marks": """
        Xub'ij: 'Chanim kinb'e.' >> xub'ij chanim kinb'e
        Ri tz'i' k'o chi' ri q'aq'. >> ri tz'i' k'o chi' ri q'aq'
        Ri ja' ‘saq’ kub'ij. >> ri ja' saq kub'ij
        ‘Jun tz’i’,’ xcha’. >> jun tz'i' xcha'
    """,
    "Tongan, with quotation marks": """
        'Oku ou 'alu ki 'api. >> 'oku ou 'alu ki 'api
        Na'a ne pehē, ‘'Oku sai.’ >> na'a ne pehē 'oku sai
        Ko e 'aho 'eni. >> ko e 'aho 'eni
    """,
    "Hawaiian, with its own letter": """
        ‘ʻO ia ka ʻōlelo,’ wahi āna. >> ʻo ia ka ʻōlelo wahi āna
        He ‘pua’ ʻula kēia. >> he pua ʻula kēia
    """,
    "English dialogue": """
        'Give 'em the dogs' bowls,' she said. >> give 'em the dogs' bowls she said
        ‘Don’t,’ he said—and left. >> don't he said and left
        'Tis a 'well-known' fact--isn't it? >> 'tis a well-known fact isn't it
        They call it 'apple pie' here... or so. >> they call it apple pie here or so
        "Wait...what?" - she asked: "Now!" >> wait what she asked now
        The girls' mother-in-law (my aunt) came,too. >> the girls' mother-in-law my aunt came too
        I was goin' to the U.S.A. at 10:30. >> i was goin' to the u.s.a at 10:30
    """,
    "Afrikaans": """
        'n Man sê 'dankie' vir 'n vrou. >> 'n man sê dankie vir 'n vrou
        Dit is ‘n boek. >> dit is 'n boek
    """,
    "Italian": """
        Un po' d'acqua, disse: ‘grazie’. >> un po' d'acqua disse grazie
    """,
    "German": """
        Er sagte: „Ein- und Ausgang“, nicht ‚Tür‘. >> er sagte ein- und ausgang nicht tür
    """,
    "Spanish dialogue": """
        -¿Qué pasa? -dijo él-. ¡Nada! >> qué pasa dijo él nada
        —Él dijo: «no pasa nada». >> él dijo no pasa nada
    """,
    "Catalan": "La col·lecció d'en Pau; dóna-m'ho! >> la col·lecció d'en pau dóna-m'ho",
    "Iroquoian length": """
        Wahèn:ron' ne ó:nen. >> wahèn:ron' ne ó:nen
        Ta: ki:, ne: ka:'a? >> ta: ki: ne: ka:'a
    """,
    "length only at the ends of words": "ma: tu ke: lo\nsi na: po",
    "length as a raised dot": "na·ti ko· pa·",
    "a colon after abbreviations": "Hän sanoi: EU:n lippu. >> hän sanoi eu:n lippu",
    "clitics and affixes": "ni-ka=ma tu-lo =pe\nsa=ne ki= mo-ta",
    "tone marks before words": "a -ya =ko lo -bha\ne -nu do =kpa",
    "Khoekhoe clicks": """
        !Gâi tsēs! >> !gâi tsēs
        |Gam ‖khaes ge ǂnû, !nona |gôan. >> |gam ‖khaes ge ǂnû !nona |gôan
        Mâ!nâ ra ||gam? >> mâ!nâ ra ||gam
    """,
    "clicks typed as slashes": "/gui //gams\n/hao /ui ta //ari /nai",
    "one slash among other clicks": "!Ui ge /Ae ra ǂû. >> !ui ge /ae ra ǂû",
    "slashes round phonemes": "It is /ta/, or /ka ma/. >> it is ta or ka ma",
    "words that differ only in their clicks": """
        ti !nâ |nâ ||nâ /nâ nâ
        ge |gui !gui /gui gui ||gui
        ra ||ā /ā !ā |ā ā
    """.rstrip()
    * 3,
    "a tone mark with no partner": 'a "do -ka\nbha "yi =nu',
    "words that differ only in tone": 'a "su -su =su su\ne =ka "ka ka -ka\n' * 4,
    "quotations that close after a stop": """
        "Come here." "Why not?" "Later," >> come here why not later
        "Sit down," "Thank you." "Good!" >> sit down thank you good
    """,
    "a question mark as a glottal stop": "?ama ta?o ki?\nlu? ne ?i",
    "both a glottal stop and a question mark": """
        Ta?o ?ina sema? >> ta?o ?ina sema
        Lu ne?a. >> lu ne?a
    """,
    "7 as a glottal stop": "Sḵwx̱wú7mesh ta 7úxwumixw, ha7lh. >> sḵwx̱wú7mesh ta 7úxwumixw ha7lh",
    "a comma as a glottal stop": "ŚW̱,ÁLE TŦE Á,LEṈ\nSI,ÁM NE SĆÁ,ĆE\nÍY, ȻENS TÁ,ĆEL".lower(),
    "tone digits and letters": "Ni3-hao3 ma5, ta⁵⁵ ka˥˩! >> ni3-hao3 ma5 ta⁵⁵ ka˥˩",
    "syllables and stress in the IPA": "ˈka.ma ˌtiːˈna‿lo",
    "Turkish": """
        Ilgaz ılık bir ırmak. >> ılgaz ılık bir ırmak
        İyi KIZ Iğdır'da. >> iyi kız ığdır'da
    """,
    "one line of Turkish": "Işık yok. >> ışık yok",
    "a dotless i under an accent": "Iiná shı̨́ dı̨́ı̨́' >> iiná shı̨́ dı̨́ı̨́'",
    "Azerbaijani": "İşıq IŞIQLI qızıl. >> işıq ışıqlı qızıl",
    "a Turkish name in English": "I met Yıldız In it. >> i met yıldız in it",
    "Greek": "Ο ΔΡΟΜΟΣ, σ' αγαπώ· ΤΕΛΟΣ; >> ο δρομος σ' αγαπώ τελος",
    "case that tells letters apart": "rAmaH vanaM gacchati\nsItA ca lakSmaNaH",
    "prefixes before names": """
        Ngikhuluma isiZulu kahle kakhulu manje. >> ngikhuluma isizulu kahle kakhulu manje
        Uhlala eThekwini noSipho futhi uyasebenza lapho namuhla ekuseni. >> uhlala ethekwini nosipho futhi uyasebenza lapho namuhla ekuseni
    """,  # noqa: E501
    "prefixes before names in most lines": """
        Bavela kwaMashu >> bavela kwamashu
        Uya eMlazi noMusa >> uya emlazi nomusa
        Sifunda isiXhosa neSABC >> sifunda isixhosa nesabc
    """,
    "the same, with no capitals for sentences": """
        ndiya eKapa noLwazi >> ndiya ekapa nolwazi
        uthetha isiXhosa >> uthetha isixhosa
    """,
    "Irish": """
        Bhí an tUachtarán i gCorcaigh. >> bhí an t-uachtarán i gcorcaigh
        Ár nAthair, i nDoire, na hAlban >> ár n-athair i ndoire na halban
    """,
    "brand names": "my iPhone and eBay on YouTube >> my iphone and ebay on youtube",
    "one capital as a letter": "taNata maNai kia\nraNona te ika",
    "capitals as tones": "NdaF kiqyaC jyaB\nLoA ntenB",
    "Cherokee": "ᎣᏏᏲ Mary. >> ᎣᏏᏲ mary",
    "Armenian": "Ինչո՞ւ ես եկել։ >> ինչու ես եկել",
    "Hebrew": 'ג׳ירפה, צה״ל, צה"ל, בית־ספר. >> ג׳ירפה צה״ל צה"ל בית־ספר',
    "Persian": "می\u200cخواهم،کتاب\u200cها؟ >> می\u200cخواهم کتاب\u200cها",
    "Malayalam": "അവന്\u200d വന്നു.\u200c >> അവന്\u200d വന്നു",
    "Hindi": "वह आया।फिर गया| >> वह आया फिर गया",
    "Tibetan": "བཀྲ་ཤིས་བདེ་ལེགས། ང་། >> བཀྲ་ཤིས་བདེ་ལེགས ང་",
    "Burmese": "သူ၏ အိမ်၌ (စာ)။ >> သူ၏ အိမ်၌ စာ",
    "Amharic": "ሰላም፡ነው። >> ሰላም ነው",
    "Chinese": "你好,世界[笑]再见（明天）。 >> 你好 世界 再见 明天",
    "Mongolian": "ᠬᠠᠷ\u180eᠠ",
    "presentation forms": "The ﬁrst Ｔｅｓｔ e\u2011mail ﺳﻼﻡ x² >> the first test e-mail سلام x²",
    "apostrophes that spell the same words": """
        t'ika wa'i q'omer
        tʼika waʼi >> t'ika wa'i
        t´ika ʼaʼ >> t'ika 'a'
    """,
    "apostrophes that spell different words": "oʻzbek maʼno gʻoya sanʼat",
    "Latin letters in Cyrillic words": "Mама пьёт мoлоко, мама. >> мама пьёт молоко мама",
    "the palochka": "кIант кIезиг цIа >> кӏант кӏезиг цӏа",
    "the palochka as a Ukrainian letter": "цІыф Іэ шІу тІу >> цӏыф ӏэ шӏу тӏу",
    "stray spaces among glottal stops": "pi' ta' 'sa' ma' ki' ru' ne' mo' ku' 'pa ti' lu'",
    "Latin words among Cyrillic": "мой iPhone и PDF-файл >> мой iphone и pdf-файл",
    "transcribers' marks": """
        ((laughs)) so (inaudible) we xxx went (0.5) home. >> so we went home
        ((points at the hill)) (Risas) {breath} *coughs* [door slams] <unk> yes >> yes
        it was (( )) (xx) ??? good XXX. >> it was good
        we heard (a very loud noise) there[noise] >> we heard a very loud noise there
        <i>so</i> taxxxi >> so taxxxi
    """,
    "notes and doubts": """
        tuka(?) (?nami) (lepo?) sa [?] >> tuka nami lepo sa
        (the baby cries again) mo (speaks French) (rooster crows) xx, ri >> mo ri
        <X pela [noise] nu X> <@ ha @> <L2 pero bueno L2> <ne ka ne> >> pela nu ha pero bueno ne ka ne
    """,  # noqa: E501
    "a Roman numeral": "En el siglo XX. >> en el siglo xx",
    "notes in full-width brackets": """
        そう（笑）です［ドアの音］【咳】ね >> そう です ね
        （拍手）はい（明日） >> はい 明日
        ええ（拍手） >> ええ
        （拍手）また >> また
    """,
    "a corpus's own labels": """
        ama (asin) tuku >> ama tuku
        (asin) mana (tuku) >> mana tuku
        shina (asin) (kay) >> shina kay
    """,
    "brackets in words": """
        pa[l]ka so(m)e k<um>ain {a}ti lu[n] >> palka some kumain ati lun
        we <ne ne> go some[where else] >> we ne ne go somewhere else
    """,
    "phonetic brackets": "[ta ŋa] >> ta ŋa\n[mi ʃo] >> mi ʃo\n[noise] >>",
}


def rows_of(corpus):
    rows = (line.strip().partition(">>") for line in corpus.strip().splitlines())
    return [(text.strip(), (words if arrow else text).strip()) for text, arrow, words in rows]


@pytest.mark.parametrize("name", CORPORA)
def test_words_stay_as_they_are_spelt(name):
    rows = rows_of(CORPORA[name])
    policy = infer_policy(texts := [text for text, _ in rows])
    expected = [unicodedata.normalize("NFC", words) for _, words in rows]
    assert [policy.apply(text) for text in texts] == expected
    stored = TextPolicy.parse(policy.dump())
    assert [stored.apply(unicodedata.normalize("NFD", text)) for text in texts] == expected
    # A lexicon and an LM have their words normalised again, one at a time.
    assert all(stored.apply(word) == word for words in expected for word in words.split())
    assert all(sentence.endswith(".") for sentence in SpellingReport(policy, texts).decisions())


@pytest.mark.parametrize("alphabet", [("'",), ("a", "k'", "'"), ("’",)])
def test_a_declared_apostrophe_is_a_letter_in_any_shape(alphabet):
    texts = ["‘ta mik’", "’no la’"]
    policy = infer_policy(texts, {"alphabet": alphabet})
    expected = ["'ta mik'", "'no la'"]
    assert [policy.apply(text) for text in texts] == [
        text.replace("'", alphabet[-1]) for text in expected
    ]


def test_an_alphabet_says_which_look_alikes_are_one_letter():
    texts = ["kʼa t'u şa", "k'a șa"]
    assert infer_policy(texts, {"alphabet": ["ʼ", "ș"]}).apply(texts[0]) == "kʼa tʼu șa"
    assert infer_policy(texts, {"alphabet": ["ʼ", "'"]}).apply(texts[0]) == texts[0]


def test_the_two_encodings_of_a_chillu_are_one_letter():
    old, new = "ഞാന്\u200d", "ഞാൻ"
    for commoner, rarer in ((old, new), (new, old)):
        assert infer_policy([commoner, commoner, rarer]).apply(rarer) == commoner
        assert infer_policy([commoner]).apply(rarer) == commoner
    assert infer_policy([old, old, new], {"alphabet": ["ൻ"]}).apply(old) == new
    assert infer_policy([old, new], {"alphabet": ["ൻ", "ന്\u200d"]}).apply(old) == old
    assert infer_policy([old], earlier=infer_policy([new])).apply(f"{old} {new}") == f"{new} {new}"
    assert infer_policy([new, "അവന് വന്നു"]).apply("അവന്") == "അവന്"  # Another word, with no joiner.


def test_other_text_is_spelt_as_the_training_text_is():
    assert infer_policy(["ʻaʻole kēia"]).apply("'A’ole!") == "ʻaʻole"
    assert infer_policy(["k'ak' ja'"]).apply("Kʼakʼ") == "k'ak'"
    assert infer_policy(["ta mi"]).apply("ta-mi ka:ma") == "ta-mi ka:ma"
    without_hyphens = infer_policy(["A WELL KNOWN DOG'S TALE"] * 300, default_case="upper")
    assert without_hyphens.apply("A 'well-known' tale") == "A WELL KNOWN TALE"


def test_a_few_slips_in_a_long_text_decide_nothing():
    english = ["Is it here? Yes! He said: go, now.", "'Go,' he said. It is 'here' now."] * 100
    policy = infer_policy([*english, "Go !now", "It is.He said", "the dogs' 'em", "he ?said"])
    assert (policy.initial_marks, policy.final_marks) == ("", "")
    assert policy.apply("It is.He said: 'go'!") == "it is he said go"


def test_what_is_given_overrules_the_text():
    texts = ["Irmak ılık-su ta:ma ka: [oh yes] <pa> [noise]"]
    overrides = {"dotless_i": False, "separators": "-", "final_marks": "", "brackets": "speech"}
    assert infer_policy(texts).apply(texts[0]) == "ırmak ılık-su ta:ma ka:"
    assert infer_policy(texts, overrides).apply(texts[0]) == "irmak ılık su ta:ma ka oh yes pa"
    assert infer_policy(texts, {"case": "upper"}).apply("ılık iyi") == "ILIK İYİ"


def test_a_separator_inside_a_word_is_dropped_even_if_it_is_a_letter_at_its_edges():
    policy = infer_policy([], {"separators": "-", "initial_marks": "-", "final_marks": "-"})
    assert policy.apply("mu-ra -ti ko-") == "mu ra -ti ko-"


@pytest.mark.parametrize("marks", ["\"='", "'", "!'", "|/", '!"'])
def test_a_suggested_option_can_be_typed_as_it_is_shown(marks):
    policy = infer_policy([], {"initial_marks": marks + "-"})
    (sentence,) = SpellingReport(policy, ["ta -mi"]).decisions()
    assert shlex.split(sentence.partition(" pass ")[2][:-1]) == ["--initial-marks", marks]


def test_a_kept_mark_is_one_symbol():
    policy = infer_policy([], {"tags": "keep"})
    text = policy.apply("a ((Door slams)) xxx (inaudible) b[c]d")
    assert text == "a [door_slams] [xxx] [inaudible] bcd" == policy.apply(text)
    assert policy.split_letters(text)[2::2][:3] == ["[door_slams]", "[xxx]", "[inaudible]"]


def test_what_is_dropped_is_counted():
    dropped = infer_policy([]).dropped("((Laughs)) ta[n]ga, xxx ‘k’a’ xxx")
    assert dropped == {"((laughs))": 1, "xxx": 2, "[": 1, "]": 1, ",": 1, "'": 2}


def test_a_written_transcript_is_aligned_without_its_tags():
    text = "'Ab ((a door slams)) xxx a[b]a-b, ba'"
    policy = infer_policy([text], {"initial_marks": "'"})
    script = tokenize_transcript(text, TextProcessor(policy, CharTokenizer(list(" '-ab"), policy)))
    assert [text[word.start : word.end] for word in script] == ["'Ab", "a[b]a-b,", "ba'"]
    assert script[0].encodings == [[1, 3, 4]]


def test_a_model_that_learns_more_keeps_its_letters():
    earlier = infer_policy(["!ama ılık ka:ta mo:"])
    assert infer_policy(["ta"], earlier=earlier).apply("!Ila mo:") == "!ıla mo:"


def test_text_is_matched_to_a_vocabulary():
    policy = policy_for_vocabulary(["!ama", "ılık", "ka:ta", "mo:", "a-b"], ["Ilık mo:"], {})
    assert policy.apply("Ilık mo: !ama a-b") == "ılık mo: !ama a-b"


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.text("ak I1'‘’‚\":!?-=.,([<{}>])*|x\u0301\u200c你", max_size=14), max_size=3))
def test_any_text_gives_letters_of_its_own_in_order(texts):
    policy = infer_policy(texts)
    SpellingReport(policy, texts).decisions()
    for text in texts:
        rest = iter(unicodedata.normalize("NFD", policy.fold(text)))
        words = unicodedata.normalize("NFD", policy.apply(text))
        assert all(letter in rest for letter in words if letter.isalnum())


def test_no_mark_inside_a_word_splits_it():
    rng = random.Random(0)
    for _ in range(300):
        parts = ["".join(rng.choices("akn", k=rng.randint(1, 3))) for _ in range(12)]
        text = "".join(part + rng.choice("-=:!?|.·'/_    ") for part in parts) + "a"
        assert infer_policy([text]).apply(text) == text
