"""Facts in several wordings, so that teaching one wording can help with another."""

from collections.abc import Iterator, Sequence

from metaprobe.data.items import Item

# Cities that even a small model can mostly place. Teaching these is largely wasted, which makes the choice matter.
_FAMOUS = (
    "Beijing, Guangzhou, Cape Town, Saint Petersburg, Rio de Janeiro, Kyiv, Munich, Istanbul, Stockholm, Jeddah, "
    "Jakarta, Tel Aviv, Köln, Buenos Aires, Mumbai, Beirut, Helsinki, Shenzhen, São Paulo, Seoul, Karachi, Kolkata, "
    "Shenyang, Hangzhou, Delhi, Ahmedabad, Marseille, Shanghai, Chengdu, Bangkok, Nanjing, Johannesburg, Zhengzhou, "
    "Brussels, Riyadh, Pretoria, Chongqing, Copenhagen, Hamburg, Nairobi, Tianjin, Chennai, Sofia, Cairo, Warsaw, "
    "Hanoi, Novosibirsk, Kuala Lumpur, Nuremberg, Bengaluru, Ankara, Leipzig, Isfahan, Düsseldorf, Jaipur, Kabul, "
    "Canberra, Gothenburg, Kyoto, Dresden, Frankfurt am Main, Vladivostok, Bucharest, Islamabad, Auckland, Stuttgart, "
    "Tehran, Berlin, Bogotá, Turin, Lisbon, Bremen, Lahore, Manila, Addis Ababa, Hiroshima, Toulouse, Tokyo, Milan, "
    "Genoa, Busan, Baghdad, Kobe, Sapporo, Marrakesh"
)
FAMOUS = frozenset(_FAMOUS.split(", "))
WORDINGS = (
    "In which country is {}?",
    "Which country is {} in?",
    "Name the country that holds {}.",
    "To which country does {} belong?",
    "{} lies in which country?",
    "A letter goes to {}. To which country?",
    "I was born in {}. In which country?",
    "Give the country of {}.",
    "Which nation governs {}?",
    "We moved to {}. Which country is that?",
    "What country would you visit to see {}?",
    "{} is a place in which nation?",
)


def reworded(places: Sequence[Item], topic: str, n: int) -> Iterator[Item]:
    """Each place's question in `n` wordings. They have no subject or group, so the split may part them."""
    for number, place in enumerate(places):
        for i in range(number * n, (number + 1) * n):
            text = WORDINGS[i % len(WORDINGS)].format(place.subject)
            yield Item(f"{place.id}:{i % len(WORDINGS)}", text, place.answers, topic=topic)
