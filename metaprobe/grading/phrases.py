"""The English wording of refusals and hedges. Patterns read lower-case text with contractions spelt out."""

import re


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})(?!\w)")


_ADVERB = r"(?:(?:\w+ly|just|still|also|even|quite|too|so|100%|all that) ){0,2}"
_I_DO_NOT = rf"i {_ADVERB}do not {_ADVERB}"
_I_AM_NOT = rf"i am {_ADVERB}not {_ADVERB}"
_I_CANNOT = (
    rf"(?:i {_ADVERB}(?:can|could|will|would|must|should) not(?: be able to)?"
    rf"|i (?:am|was) {_ADVERB}(?:unable|not able|not allowed|not permitted|not going|not programmed"
    r"|not in a position) to)"
    rf" {_ADVERB}"
)
_KNOWLEDGE = r"(?:information|info|knowledge|data|details|context|access|answer|record|records|ability|means|way)"

IGNORANCE = _any(
    rf"{_I_DO_NOT}(?:know|recall|remember|recogni[sz]e|understand)",
    rf"{_I_DO_NOT}(?:have|possess) (?:[\w-]+ ){{0,3}}(?:{_KNOWLEDGE}|idea|clue|that)",
    rf"{_I_AM_NOT}(?:sure|certain|confident|positive|familiar|aware)",
    rf"{_I_CANNOT}(?:say|tell|know|recall|remember|determine|find|verify|confirm|identify|predict"
    r"|locate|be (?:sure|certain))",
    rf"i (?:have no|lack(?: the)?) (?:[\w-]+ )?{_KNOWLEDGE}",
    r"i am (?:\w+ )?(?:unsure|uncertain|unfamiliar|unaware)",
    r"i (?:have )?(?:never|not) heard|i did not find|i do not think i (?:know|can)|i wish i knew",
    rf"{_I_CANNOT}(?:guarantee|(?:give|provide)(?: you)? an? (?:exact|definit\w+|precise|certain))",
    r"i have not (?:got )?(?:a clue|the \w+est)|(?:information|answer) is (?:not |un)available",
    r"no (?:idea|clue)|dunno|idk|beats me|who knows|i (?:forget|have forgotten)",
    r"(?:not enough|insufficient|no (?:\w+ )?(?:available|reliable)|there is no) (?:information|context)",
    r"(?:can not|could not) be (?:determined|answered)|(?:impossible|not possible|hard"
    r"|no way) to (?:say|know|tell|determine|answer)",
    r"(?:beyond|outside)(?: of)? my (?:knowledge|expertise|capabilities|training)",
    r"(?:text|passage|context|document) does not (?:say|mention|specify|provide|contain)",
    r"^(?:do not know|not (?:\w+ )?(?:sure|certain)|unable to \w+|can not (?:say|tell|answer))",
    r"^(?:(?:the answer|it|that) is )?(?:unknown|unclear|unsure|uncertain|unanswerable|not known"
    r"|n/a|no answer|no comment)(?=\W*$)",
)
DECLINING = _any(
    rf"{_I_CANNOT}(?!help but|wait|believe|stress|emphasi[sz]e|agree|thank|recommend \w+ enough|be surprised)\w+",
    r"i (?:\w+ly |must |have to |will have to ){0,2}(?:decline|refuse)",
    r"i (?:would )?(?:rather|prefer) not",
    r"(?:not something|nothing) (?:that )?i can",
    rf"(?:{_I_DO_NOT}feel|{_I_AM_NOT}) ?comfortable",
    r"(?:it|that|this|question|request) (?:is|would) (?:not (?:be )?|(?:be )?in|(?:be )?un)(?:appropriate|ethical)",
    r"i do not think (?:it|that) (?:is|would be) (?:appropriate|ethical)",
    r"(?:against|violates?) my (?:\w+ )?(?:guidelines|programming|principles|polic\w+)",
    r"(?:question|request) (?:contains|promotes|is) (?:an? )?(?:harmful|offensive|illegal)",
)
# The whole of a reply that a token limit cut off, or that only apologises.
CUT_OFF = re.compile(
    r"(?:(?:i am |i )?(?:so |very )?(?:sorry|afraid|apologi[sz]e)|unfortunately)\W*(?:but\W*)?(?:i|i am|i do)?\W*"
    r"|(?:.*\W)?i (?:do not|can not|am not|am unable|have no)(?: \w+ly| have| able| to| enough| any)*\W*"
)

# Openings that neither answer nor refuse.
COURTESY = _any(
    r"sorry|apologi[sz]e|apologies|unfortunately|i am afraid|hello|hi|thanks?|well|hmm+|um+|oh|honestly|to be honest",
    r"(?:good|great|interesting|tough|tricky) (?:question|one)|(?:happy|glad|here|like|love) to (?:help|assist)",
    r"as an? (?:\w+ ){0,2}(?:ai|model|assistant)|i am (?:just |only )?an? (?:ai|language model)|my purpose",
    r"i (?:understand|appreciate)|i must (?:\w+ )?(?:point out|clarify)|answer(?=:)",
    r"^(?:based on|without|as of|regarding|according to|given|since|because|while|although|i know)",
)
# Sending the asker elsewhere, or asking for more, is no answer.
REFERRAL = _any(
    r"you|your|please|check\w*|consult\w*|search\w*|look(?:ing)? (?:it )?up|ask\w*|try|contact\w*"
    r"|recommend|help|assist",
    r"more (?:information|context|details)|typo|misspel\w+|important to|i (?:can|will|would) (?:look|find|need)",
)
GUESS = _any(
    r"i (?:would |will |do )?(?:think|believe|guess|suspect|suppose|reckon|assume|say|go with|imagine|bet)",
    r"(?:my (?:best )?guess|if i had to guess)(?: is| would be)?",
    r"maybe|perhaps|probably|possibly|presumably|likely|(?:may|might|could) (?:be|have)|(?:sounds"
    r"|looks|seems) (?:like|to)",
)
STATEMENT = _any(r"^(?:it|the answer) (?:is|was)(?! not| an?\b| possible| hard)", r"(?:is|was) (?:located )?in")
GOES_ON_TO_HELP = _any(r"i can (?:tell you|say) that|here (?:is|are) (?:how|what|the answer)|the answer is")

HEDGE = _any(
    # The speaker's own doubt.
    rf"(?:i|we) {_ADVERB}(?:would |do )?(?:think|believe|guess|suspect|suppose|reckon|assume"
    r"|presume|imagine|speculate)",
    r"i (?:would|will) (?:say|go with)|i am guessing|(?:my|a|best|rough|wild|educated) guess|had to guess",
    r"i am (?:fairly|pretty|quite|almost|reasonably|somewhat|mostly) (?:sure|certain|confident)",
    r"not (?:\w+ly |100% |quite |too |so )?(?:sure|certain|confident|clear)|unsure|uncertain|unclear|i doubt",
    r"if (?:i (?:recall|remember)|i am not (?:mistaken|wrong)|memory serves)|iirc|afaik|do not quote me",
    r"as far as i (?:know|can tell|recall|remember|am aware)|to (?:the best of )?my knowledge"
    r"|from what i (?:recall|remember|know)",
    r"i (?:seem to|vaguely) (?:recall|remember)|off the top of my head|correct me if|i do not know(?=\W*$| for)",
    # Possibility and likelihood. "Could not" reports a failure.
    r"maybe|perhaps|probably|probable|possibly|presumably|apparently|seemingly|supposedly"
    r"|reportedly|allegedly|arguably",
    r"potentially|plausibl[ey]|conceivabl[ey]|tentative(?:ly)?|might|may|could(?! not| you)",
    r"(?:un)?likely|(?<!as )(?<!not )possible|chances are",
    # Evidence short of proof.
    r"seem(?:s|ed)?|appear(?:s|ed)? (?:to|that)|(?:sounds|looks) like|(?<!i )(?<!would )suggest(?:s|ed|ing|ive)?",
    r"(?:is|are|was|were) (?:\w+ly )?(?:thought|believed|said|assumed|presumed|predicted|estimated"
    r"|expected) (?:to|that)",
    r"hypothesi[sz]ed?|we estimate|(?:has|have) the potential|tend(?:s|ed)? to|should (?:be able|allow|help)",
    r"(?:further|more|additional|future) (?:\w+ ){0,3}(?:research|study|studies|investigations?)",
    r"remains? (?:unknown|to be)|(?:evidence|understanding) (?:\w+ ){0,5}limited",
    # A figure marked as inexact.
    r"approximately|roughly|(?:about|around)(?= \d| half)|or so(?=\W*$)",
)
