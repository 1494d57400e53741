package space

import (
	"slices"
	"testing"
	"time"
)

func holder(id uint32, worth Worth, frees int64) Holder {
	return Holder{ID: id, Worth: worth, Frees: frees, LastUsed: time.Unix(int64(id), 0), Group: string(rune('a' + id))}
}

func with(h Holder, change func(*Holder)) Holder {
	change(&h)
	return h
}

func held(h *Holder)      { h.Held = true }
func undecided(h *Holder) { h.Held, h.Undecided = true, true }
func refused(h *Holder)   { h.Held, h.Surplus = true, h.Frees }
func beingRead(h *Holder) { h.BeingRead = true }
func sharing(h *Holder)   { h.Held, h.SharesSurplus, h.Group = true, true, "twins" }
func twin(h *Holder)      { h.Group = "twins" }

func TestChoose(t *testing.T) {
	cold, warm := holder(1, Ordinary, 10), holder(2, Ordinary, 10)
	evict := func(ids ...uint32) (p Plan) {
		for _, id := range ids {
			p.Steps = append(p.Steps, Step{ID: id})
		}
		return p
	}
	for name, c := range map[string]struct {
		holders []Holder
		request Request
		want    Plan
	}{
		"room enough":               {[]Holder{cold}, Request{Short: 0}, Plan{}},
		"the coldest":               {[]Holder{warm, cold}, Request{Short: 10}, evict(1)},
		"as many as it takes":       {[]Holder{warm, cold}, Request{Short: 11}, evict(1, 2)},
		"a large one spares others": {[]Holder{cold, holder(2, Ordinary, 50)}, Request{Short: 40}, evict(2)},
		"by worth before age": {
			[]Holder{holder(1, Kept, 1), holder(2, Ordinary, 1), holder(3, Unwanted, 1), holder(4, Unnamed, 1)}, Request{Short: 4}, evict(4, 3, 2, 1),
		},
		"none, if all are not enough": {[]Holder{cold, with(warm, held)}, Request{Short: 11}, Plan{Outcome: DoesNotFit}},
		"partial takes what there is": {[]Holder{cold, with(warm, held)}, Request{Short: 11, Partial: true}, Plan{FitsInPart, []Step{{ID: 1}}}},
		"refused data, though leased": {[]Holder{cold, with(holder(3, Unwanted, 10), refused)}, Request{Short: 5}, Plan{Fits, []Step{{3, true}}}},
		"polite spares readers":       {[]Holder{with(cold, beingRead), warm}, Request{Short: 5, Polite: true}, evict(2)},
		"polite spares rules":         {[]Holder{holder(1, Kept, 10)}, Request{Short: 5, Polite: true}, Plan{Outcome: DoesNotFit}},
		"waits for the undecided":     {[]Holder{cold, with(warm, undecided)}, Request{Short: 20}, Plan{Outcome: Wait}},
		"but not in vain":             {[]Holder{cold, with(warm, undecided)}, Request{Short: 21}, Plan{Outcome: DoesNotFit}},
		"patient before it evicts":    {[]Holder{cold, with(warm, undecided)}, Request{Short: 5, Patient: true}, Plan{Outcome: Wait}},
		"leaves older requests room":  {[]Holder{cold, warm}, Request{Short: 10, Ahead: 11}, Plan{Outcome: DoesNotFit}},
		"shared files go with the last": {
			[]Holder{with(holder(1, Ordinary, 0), twin), with(holder(2, Ordinary, 0), twin)}, Request{Short: 30}, evict(1, 2),
		},
		"half a pair frees nothing": {
			[]Holder{with(holder(1, Ordinary, 0), twin), warm, with(holder(3, Ordinary, 0), twin)}, Request{Short: 10}, evict(2),
		},
		"refused data that an evictable version shares": {
			[]Holder{with(holder(1, Ordinary, 0), twin), with(holder(2, Unwanted, 0), sharing)}, Request{Short: 70}, Plan{Fits, []Step{{2, true}, {ID: 1}}},
		},
		"shared refused data is not shed in vain": {
			[]Holder{with(holder(1, Ordinary, 0), twin), with(holder(2, Unwanted, 0), sharing)}, Request{Short: 30}, evict(1),
		},
		"refused data that two share": {
			[]Holder{with(holder(1, Unwanted, 0), sharing), with(holder(2, Unwanted, 0), sharing)}, Request{Short: 40}, Plan{Fits, []Step{{1, true}, {2, true}}},
		},
	} {
		cache := Cache{Holders: c.holders, Shared: map[string]int64{"twins": 30}}
		if slices.ContainsFunc(c.holders, func(h Holder) bool { return h.SharesSurplus }) {
			cache.SharedSurplus = map[string]int64{"twins": 40}
		}
		got := cache.Choose(c.request)
		if got.Outcome != c.want.Outcome || !slices.Equal(got.Steps, c.want.Steps) {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

// kinds returns a holder of each worth in each condition.
func kinds(id uint32, frees int64) (all []Holder) {
	for worth := Unnamed; worth <= Kept; worth++ {
		for _, condition := range []func(*Holder){func(*Holder) {}, held, undecided, refused, beingRead} {
			all = append(all, with(holder(id, worth, frees), condition))
		}
	}
	return all
}

// gives is what the test itself takes a holder to give up for a request.
func gives(h Holder, r Request) int64 {
	switch {
	case r.Polite && (h.BeingRead || h.Worth == Kept):
		return 0
	case h.Held:
		return h.Surplus
	}
	return h.Frees
}

func brokenPromise(holders []Holder, r Request, plan Plan) string {
	var available, freed int64
	var last Holder
	for _, h := range holders {
		available += gives(h, r)
	}
	for _, step := range plan.Steps {
		last = holders[step.ID]
		if gives(last, r) == 0 || step.Shed != last.Held {
			return "what is held or spared is never evicted"
		}
		freed += gives(last, r)
	}
	var cheaper int64
	for _, h := range holders {
		if h.Worth < last.Worth || h.Worth == last.Worth && h.ID < last.ID {
			cheaper += gives(h, r)
		}
	}
	unnecessary := slices.ContainsFunc(plan.Steps, func(s Step) bool { return freed-gives(holders[s.ID], r) >= r.Short })
	switch {
	case (plan.Outcome == Fits) != (available >= r.Short):
		return "a request fits exactly when enough may go"
	case plan.Outcome == Fits && freed < r.Short, plan.Outcome == FitsInPart && (freed != available || !r.Partial):
		return "the steps give the room"
	case plan.Outcome != Fits && plan.Outcome != FitsInPart && len(plan.Steps) > 0:
		return "nothing is evicted for a request that fails"
	case unnecessary:
		return "no more is evicted than is needed"
	case len(plan.Steps) > 0 && cheaper >= r.Short:
		return "less valuable data goes first"
	}
	return ""
}

func TestChooseKeepsThePromisesForEveryCacheOfThree(t *testing.T) {
	var requests []Request
	for short := range int64(9) {
		for flags := range 4 {
			requests = append(requests, Request{Short: short, Partial: flags&1 != 0, Polite: flags&2 != 0})
		}
	}
	var outcomes [DoesNotFit + 1]int
	for _, a := range kinds(0, 2) {
		for _, b := range kinds(1, 1) {
			for _, c := range kinds(2, 4) {
				cache := Cache{Holders: []Holder{a, b, c}}
				for _, r := range requests {
					plan := cache.Choose(r)
					outcomes[plan.Outcome]++
					if promise := brokenPromise(cache.Holders, r, plan); promise != "" {
						t.Fatalf("%s, but\n%+v and\n%+v give\n%+v", promise, cache.Holders, r, plan)
					}
				}
			}
		}
	}
	if slices.Contains(outcomes[:], 0) {
		t.Errorf("some outcome never came: %v", outcomes)
	}
}

func TestSpareIsTheMostThatStillFits(t *testing.T) {
	c := Cache{Holders: []Holder{holder(1, Ordinary, 10), holder(2, Kept, 20), with(holder(3, Ordinary, 40), held)}}
	for _, r := range []Request{{Short: 4}, {Short: 4, Polite: true}, {Short: 4, Ahead: 7}, {Short: 35}} {
		r.Short += c.Spare(r)
		most := c.Choose(r).Outcome
		r.Short++
		if more := c.Choose(r).Outcome; most != Fits || more != DoesNotFit {
			t.Errorf("%+v has the outcome %v, and %v with a byte less", r, more, most)
		}
	}
}
