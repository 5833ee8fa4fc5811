"""What a study is written against: `mp.Study`, its options and its runner, and the helpers of `toolkit`."""
