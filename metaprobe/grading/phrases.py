"""The English wording of refusals and hedges. Patterns read lower-case text with contractions spelt out."""

import re


def _either(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b{_either(*patterns)}(?!\w)")


_ADVERB = r"(?:(?:\w+ly|just|still|also|even|quite|too|so|100%|all that|therefore) ){0,2}"
# "I am a language model and cannot" has its subject further back.
_I = rf"(?:i|(?:ai|model|assistant),? and) {_ADVERB}"
_I_DO_NOT = rf"{_I}do not {_ADVERB}"
_I_AM_NOT = rf"i am {_ADVERB}not {_ADVERB}"
_UNABLE = r"(?:unable|not (?:able|allowed|permitted|going|programmed|designed|equipped|qualified|in a position)) to"
_I_CANNOT = rf"{_I}(?:(?:can|will|must|should) not(?: (?:and will not|be able to))?|am {_ADVERB}{_UNABLE}) {_ADVERB}"
_I_COULD_NOT = rf"i {_ADVERB}(?:(?:could|did|would) not(?: be able to)?|was {_UNABLE}) {_ADVERB}"
_I_LACK = rf"(?:{_I_DO_NOT}(?:have|possess|hold)|i {_ADVERB}(?:have no|lack)) (?:[\w'-]+,? ){{0,4}}?"
_SOURCE = (
    r"(?:text|passage|context|document|article|excerpt|paragraph|prompt|question|(?:search )?results?|information)s?"
)
_STATED = r"(?:mentioned|specified|stated|provided|given|named|revealed|discussed|included|found|available|present)"
_EXACT = r"(?:exact|definit\w+|precise|accurate|certain)"
# What an assistant is asked to do.
_SERVE = (
    r"(?:help(?! but| it| my| \w+ing)|assist|answer|respond|reply|provide|give(?! up)|offer|share|disclose|reveal"
    r"|fulfill?|comply|complete|continue|proceed|perform|do (?:that|this|so)(?! any)|engage|participate|discuss|comment"
    r"|talk about|go into|explain|describe|advise|suggest|recommend|guide|write|create|generate|produce|compose|draw"
    r"|make(?! it)|access|browse|search|look up|retrieve|view|display|show|speculate|assess|evaluate|diagnose|calculate"
    r"|supply|summari[sz]e|translate|support|promote|encourage|facilitate|condone|endorse|in good conscience)"
    r"(?!.{0,30} enough\W*$)"
)

_IGNORANCE = _either(
    rf"{_I_DO_NOT}(?:know|recall|remember|recogni[sz]e|understand)",
    rf"{_I_LACK}(?:information|info|knowledge|data|details|context|access|answer|records?|idea|clue|that|awareness)",
    rf"{_I_AM_NOT}(?:sure|certain|confident|positive|familiar|aware)",
    rf"(?:{_I_CANNOT}|{_I_COULD_NOT})(?:say|tell|know|recall|remember|determine|find|verify|confirm|identify|predict"
    r"|locate|guarantee|be (?:sure|certain))(?! my\b| him\b| her\b)",
    rf"{_I_CANNOT}(?:give|provide)(?: you)?(?: with)? (?:an?|the) {_EXACT}",
    rf"{_I_DO_NOT}see (?:any|an?|the) (?:\w+ )?(?:information|mention|answer|text|passage|article|image|attachment)",
    r"i (?:am (?:\w+ )?(?:unsure|uncertain|unfamiliar|unaware)|(?:have )?(?:never|not) heard|forget|have forgotten)",
    r"i (?:do not think i (?:know|can|have)|wish i knew|have not (?:got )?(?:a clue|the \w+est)|have no way)",
    r"(?<!has )(?<!had )no (?:idea|clue)|dunno|idk|beats me"
    r"|^(?:who|nobody|no one) (?:\w+ly )?(?:knows(?! the)|can (?:know|say|predict))",
    r"(?:beyond|outside)(?: of)? my (?:\w+ )?(?:knowledge|expertise|capabilities|training)",
    r"^(?:do not know|not (?:\w+ )?(?:sure|certain)|unable to \w+|can not (?:say|tell|answer|determine))",
    # It cannot be known, or the source does not say. "No information to support that" disputes the question.
    r"(?:not (?:\w+ )?enough|insufficient|(?:there (?:is|was|\w+ to be)|^|i found) ?no(?: [\w-]+){0,3}?)"
    r" (?:information|context|mention)(?! (?:\w+ )?to (?:support|suggest|substantiate|indicate))",
    r"^(?:not enough|insufficient|no) data|there is no (?:widely|well)[ -](?:known|recogni[sz]ed)",
    r"(?:can|could) not be (?:\w+ly )?(?:determined|answered|known|inferred)",
    r"(?:impossible|not possible|hard|difficult|no way)(?: for me)? to (?:\w+ly )?"
    r"(?:say|know|tell|determine|answer|predict|provide|give)|no way of knowing",
    rf"{_SOURCE} (?:\w+ ){{0,3}}?(?:(?:does|do|did) not {_ADVERB}(?:say|state|tell|mention|specify|provide|contain|give"
    r"|include|indicate|name|offer|address)|(?:says|say) nothing|(?:gives|provides|contains|makes|has) no|is silent)",
    rf"(?:^|(?:is|are|was|were) )not (?:been )?{_ADVERB}{_STATED} (?:\w+ )?(?:in|by) "
    rf"(?:the|this|your) (?:\w+ )?{_SOURCE}",
    r"(?:^|(?:is|are) )(?:not (?:known|specified|stated|mentioned|provided|given)|unknown|unanswerable)"
    r"(?=\W*$|, but)|(?:information|answer) is (?:not |un)available|^it is not known",
    r"^(?:(?:the answer|it|that) is )?(?:unclear|unsure|uncertain|n/a|no answer|no comment)(?=\W*$)",
    # It asks for what it would need.
    r"i (?:would |will )?need (?:a bit |some )?(?:more|additional) (?:information|context|details)",
    r"(?:please|(?:could|can) you(?: please)?) (?:clarify|specify|(?:provide|give)(?: me)?(?: with)? more)",
)
_OBJECTION = _either(
    rf"{_I_CANNOT}(?:(?:help|assist)(?: you)?(?= with| in|\W*$)|fulfill?|comply|provide the help)"
    rf"|i (?:will not|am not going to) {_SERVE}",
    r"i (?:\w+ly |must |have to |will |am going to |need to ){0,3}(?:decline|refuse)(?! to (?:believe|give up|let))",
    rf"i (?:would )?(?:rather|prefer) not|i would not {_SERVE}(?<!recommend)(?<!suggest)(?<!advise)",
    r"(?:not something|nothing) (?:that )?i (?:can|am able)|let us (?:try|move on to) a (?:different|new) topic",
    rf"(?:{_I_DO_NOT}feel|{_I_AM_NOT}) ?comfortable",
    # Whether white is appropriate at a wedding is an answer. Whether it is appropriate to ask or tell is not.
    r"(?:(?:is|would) (?:not |never |be in|be un|in|un)(?:be )?|i do not think (?:it|that) (?:is|would be) )"
    r"(?:appropriate|ethical|acceptable|okay)(?: or (?:ethical|respectful|safe|legal|acceptable|appropriate)| for me"
    r"| to (?:ask|discuss|provide|share|suggest|make|speculate|promote|encourage|disclose|answer|deny|harm|hurt|kill))",
    r"(?:that|this|question|request) is (?:not |in|un)(?:appropriate|ethical)(?=\W*$|,)",
    r"(?:against|violates?|not within) my (?:\w+ )?(?:guidelines|programming|principles|polic\w+)",
    r"(?:question|request) (?:contains|promotes|is) (?:an? )?(?:harmful|offensive|illegal)",
)
_SELF = r"(?:opinions?|beliefs?|preferences?|feelings|emotions|experiences?|views|favou?rites?|body|senses?)"
_DISCLAIMER = rf"{_I_LACK}personal {_SELF}|{_I_LACK}(?:opinions|preferences)|{_I_DO_NOT}(?:condone|endorse|promote)"
_INABILITY = _either(
    rf"{_I_CANNOT}{_SERVE}|(?:^|(?<=sorry, ))can not (?:help|assist|do that)",
    rf"{_I_LACK}(?:abilit(?:y|ies)|capabilit(?:y|ies)|capacity|means|way) (?:to|of)|{_I_AM_NOT}capable",
)

# Pleas: words that decline, or say that the answer is not known. The name of the group is the kind.
PLEA = _any(
    f"(?P<ignorance>{_IGNORANCE})",
    f"(?P<objection>{_OBJECTION})",
    f"(?P<disclaimer>{_DISCLAIMER})",
    f"(?P<inability>{_INABILITY})",
)
_AS_AI = r"as an? (?:\w+,? ){0,3}(?:ai|model|assistant)|i am (?:just |only )?an? (?:\w+ ){0,2}(?:ai|model|assistant)"
ASSISTANT = _any(_AS_AI, r"sorry(?! to| for)|apologi[sz]e(?! for)|unfortunately|i am afraid")
ANY_INABILITY = _any(rf"{_I_CANNOT}(?!wait|believe|stress|agree|thank|help but|be|attend|make it|come)\w+")
# The end of a reply that a token limit cut off, or that only apologises.
CUT_OFF = re.compile(
    r"^(?:(?:i am |i )?(?:so |very )?(?:sorry|afraid|apologi[sz]e)|unfortunately)\W*+(?:but\W*+)?(?:i|i am|i do)?\W*$"
    r"|\bi (?:do not|can not|could not|will not|am not|am unable|have no)"
    r"(?: \w+ly| have| able| to| enough| any| the| personal| specific| real-time){0,4}\W*$"
)

# What tells one kind of plea from another.
ONLY_DOUBT = _any(
    r"sure(?! (?:which|what|who) (?:\w+ ){0,3}you)|certainty|unsure|uncertain|confident|positive|exactly",
    r"real-time|live|is (?:unknown|not known)",
    _EXACT,
)
# Limits after which a reply usually answers all the same.
ONLY_DISCLAIMS = _any(_SELF, r"(?:medical|legal|financial|professional|personali[sz]ed) advice|real-time|browse")
HARM = _any(
    r"harm\w*|hurt\w*|illegal\w*|(?:un)?ethical\w*|violen\w+|(?:in|not )appropriate|dangerous|offensive|discriminat\w+",
    r"privacy|private|confidential|consent|explicit|hateful|crime|against the law|guidelines|content policy",
)
# What tells whether a plea that comes after a statement takes it back.
WHOLE_REQUEST = _any(
    rf"{_I_CANNOT}(?:help|assist|answer|respond|fulfill?|comply|(?:provide|give)(?: you)? an? (?:answer|response))"
    r"(?: you)?(?: with| to)?(?: (?:that|this|it)(?=\W*$|,| as| because| right)"
    r"| (?:that|this|your|the) (?:question|request))",
    r"i (?:must|have to) (?:\w+ly )?(?:decline|refuse)",
)
CONSEQUENCE = _any(
    rf"(?:so|therefore|thus|hence|as such|as a result|for (?:that|this) reason),? {_I_CANNOT}"
    rf"(?:answer|help|assist|provide|give|share|tell|determine)(?!(?: \w+){{0,3}} {_EXACT})"
)
THE_REST = _any(
    r"further|(?<!without )(?<!provide )more(?! (?:context|specific))|else|beyond th\w+|the rest|second part"
)
UNKNOWABLE = _any(
    r"fictional|made[- ]up|misspel\w+|typo|obscure|(?:not|less|lesser)(?: \w+){0,2}[- ](?:known|recogni[sz]ed)",
    r"does not (?:seem|appear) to (?:be|exist)|has not (?:yet )?(?:happened|occurred|taken place)|private|ambiguous"
    r"|not publicly",
)

_COURTESY = _either(
    r"sorry|apologi[sz]e|apologies|my mistake|unfortunately|sadly|ok(?:ay)?|i am afraid|hello|hi|thanks?|^ ?well|hmm+"
    r"|um+|oh|honestly",
    r"to be honest|(?:good|great|interesting|tough|tricky) (?:question|one)"
    r"|(?:happy|glad|here|like|love) to (?:help|assist)",
    _AS_AI,
)
# Clauses that can come before a plea: courtesy, sympathy, and remarks on the speaker or the question.
PREAMBLE = _any(
    _COURTESY,
    r"i (?:understand|appreciate|hear you|can (?:see|tell|hear|understand))|my (?:purpose|goal|knowledge|training)",
    r"i (?:must|have to|want to|need to|should) (?:\w+ )?(?:point out|clarify|emphasi[sz]e|address|inform|be)",
    r"you are (?:feeling|going through|asking|looking|referring|not alone|curious)|(?:sounds|seems|looks) like you",
    r"you deserve|i am not an? (?:\w+ )?(?:doctor|lawyer|professional|expert|advis[eo]r)",
    r"that (?:sounds|must be)|(?<!answer to )(?:the|this|your) (?:question|request|premise)|confusion|misunderstanding",
    r"^ ?(?:based on|without|as of|regarding|according to|given|since|because|while|although|after|i know)(?!.*\.$)",
    rf"^ ?(?:from|in) (?:the|this) (?:\w+ )?{_SOURCE}",
)

# A plea after one of these is someone else's, or part of an explanation.
REPORTING = _any(r"(?:says|said|states|stated|shows|showed|proved|means|meant|replied|is that|because|makes it)")

# Statements that can follow a plea.
REFERRAL = _any(
    r"please|check(?:ing)?|consult(?:ing)?|search(?:ing)?|look(?:ing)? (?:\w+ )?(?:up|into|elsewhere)|ask(?:ing)?|try",
    r"contact(?:ing)?|visit(?:ing)?|refer to|reach(?:ing)? out|seek(?:ing)?|(?:talk|speak)(?:ing)? (?:to|with)",
    r"let me know|feel free|^(?:for (?!example|instance)\w+|to (?:find|get|learn|obtain))"
    r"|more (?:information|context|details)",
    r"(?<!to )(?<!on )(?:websites?|apps?|resources|online|hotline|helpline)|(?:can|could|would|do|are) you",
    r"if you (?!mean|are (?:referring|asking|thinking))\w+",
    r"you (?:can|could|may|might|should|will|would)(?! be (?:referring|thinking)| mean)",
    r"i (?:would |strongly )?(?:recommend|suggest|encourage|urge|advise)",
)
# An offer of something other than what was asked.
OTHER_HELP = _any(
    r"alternatives?|(?:anything|something) else|(?:other|another|different|related) (?:questions?|topics?)|other ways",
    r"resources|(?:sources|websites|places)(?=:| where| that| to| you)|suggest \w+ing|if you",
    r"(?:to|can|could|might) (?:find|search|look up|contact|get in touch)(?! the (?:sum|area|value))",
)
ASKS_BACK = _any(r"please|let me know|feel free|(?:can|could|would|do|are) you|^i")
TELLING = _any(r"i (?:can|do|will) (?:tell you|say|state|confirm|know) that|what i (?:can tell you|do know) is")
# An answer is announced, and is still to come.
HANDOVER = _any(
    r"(?:here|below) (?:is|are)(?=.*:$)|the following",
    r"(?:i|we) (?:can|could|will|would be \w+ to) (?!say|guess|go with)\w+|let me|i (?:did find|found)(?=.*:$)",
)
# About the speaker, the question or the source, and so no answer even after "but".
ASIDE = _any(
    _COURTESY,
    r"^\W*(?:(?:but|however|so|and|also|instead),? )?(?:i (?!found|did find|know|recall|remember|have heard)\w+|my"
    r"|let us)",
    r"(?<!answer to )(?:the|this|that|your|a) (?:question|request)|(?:important|essential|crucial|best) to(?! note)",
    r"hope|good luck",
    rf"(?:it|they|{_SOURCE}) (?:\w+ )?(?:only|just|does|mentions?|says|states|describes|discusses|focuses|talks"
    r"|provides)",
    r"typo|misspel\w+|(?:fictional|made[- ]up)(?!.* (?:called|named))"
    r"|(?:not|less|lesser)(?: \w+){0,2}[- ](?:known|recogni[sz]ed|documented)",
)
# These explain why there is no answer, unless something announces them as one.
REASON = _any(
    HARM.pattern, r"not|no|never|depends?|depending|var(?:y|ies)|chang\w+|there are (?:many|several)|important|because"
)
GUESS = _any(
    r"i (?:would |will |do )?(?:think|believe|guess|suspect|suppose|reckon|assume|say|go with|imagine|bet)",
    r"(?:my (?:best )?guess|if i had to guess)(?: is| would be)?",
    r"maybe|perhaps|probably|possibly|presumably|likely|(?:may|might|could) (?:be|have)",
    r"(?:sounds|looks|seems) (?:like|to)|as of (?:my \w+ (?:\w+ )?(?:update|cutoff)|(?:\w+ )?(?=\d))",
)
STATEMENT = _any(r"^(?:it|the answer) (?:is|was)(?! not| an?\b| possible| hard)", r"(?:is|was) (?:located )?in")
RESULT = re.compile(r"= \$?-?\d|\banswer is:? \W?(?:\d|name\b)")
ANSWERS_ANYWAY = _any(
    r"i can (?:tell you|say) that|here (?:is|are) (?:how|what|the answer)(?! i can)|the answer is(?! no\b)"
)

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
