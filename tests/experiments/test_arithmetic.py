from rljax.experiments import arithmetic


def test_held_out_pairs_are_not_trained_on_in_either_order():
    def pairs(split):
        return {frozenset(row["prompt"][0]["content"].strip("?").split()[2::2]) for row in arithmetic.sums(split)}

    assert len(pairs("test")) >= 200 and not pairs("test") & pairs("train")


def test_a_reply_is_right_if_it_stops_and_its_last_number_is_the_sum():
    right = ["85", "37 + 48 = 85.", "It is **85**!", "85.0"]
    wrong = ["85 = 37 + 48", "185", "-85", "85.5", "1,085", "", "eighty-five"]
    replies = right + wrong
    assert arithmetic.right_sum(replies, [85] * 11, [True] * 11) == [1] * 4 + [0] * 7
    assert arithmetic.right_sum(["85"], [85], [False]) == [0]
