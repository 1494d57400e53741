package source

import (
	"container/heap"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// simulation is nodes that keep their depth filled, and a NAS with a fixed number of servers, in virtual time.
type simulation struct {
	servers int // 0 for a NAS that never queues
	nodes   int
	// stagger is the time between two nodes' starts.
	stagger time.Duration
	// next makes up a request: its kind, its time at a server, and its time elsewhere. With no time at a server it is cached.
	next func(since time.Duration, random *rand.Rand) (k kind, service, elsewhere time.Duration)
}

type outcome struct {
	busy   float64 // the share of the servers' time in use
	wait   float64 // the 99th percentile over time of the wait for a server, in mean service times
	depths []float64
}

type pending struct {
	answer
	node int
}

type byTime []pending

func (h byTime) Len() int           { return len(h) }
func (h byTime) Less(i, j int) bool { return h[i].at.Before(h[j].at) }
func (h byTime) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *byTime) Push(p any)        { *h = append(*h, p.(pending)) } //nolint:forcetypeassert // container/heap's interface
func (h *byTime) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}

// run measures from one moment to another.
func (s simulation) run(seed uint64, from, to time.Duration) outcome {
	random := rand.New(rand.NewPCG(seed, 0))
	start := time.Unix(1_700_000_000, random.Int64N(4e9))
	depths, inflight, freeAt := make([]*depth, s.nodes), make([]int, s.nodes), make([]time.Duration, s.servers)
	result := outcome{depths: make([]float64, s.nodes)}
	var answers byTime
	var busy time.Duration
	var served int
	var waits []time.Duration
	for now, sampleAt := time.Duration(0), from; now < to; {
		for node := range depths {
			if depths[node] == nil && now >= time.Duration(node)*s.stagger {
				depths[node] = newDepth()
			}
			for ; depths[node] != nil && inflight[node] < depths[node].limit(); inflight[node]++ {
				depths[node].begin(start.Add(now), inflight[node])
				k, service, elsewhere := s.next(now, random)
				end := now + service
				if service > 0 && s.servers > 0 {
					server := slices.Index(freeAt, slices.Min(freeAt))
					end = max(freeAt[server], now) + service
					freeAt[server] = end
				}
				if now >= from && service > 0 {
					busy += service
					served++
				}
				heap.Push(&answers, pending{answer{kind: k, at: start.Add(end + elsewhere), latency: end + elsewhere - now}, node})
			}
		}
		p := heap.Pop(&answers).(pending) //nolint:forcetypeassert // container/heap's interface
		now = p.at.Sub(start)
		for ; sampleAt < now; sampleAt += 5 * time.Millisecond {
			waits = append(waits, 0)
			if s.servers > 0 {
				waits[len(waits)-1] = max(slices.Min(freeAt)-sampleAt, 0)
			}
			for node, n := range inflight {
				result.depths[node] += float64(n)
			}
		}
		p.inflight = inflight[p.node]
		inflight[p.node]--
		depths[p.node].record(p.answer)
	}
	slices.Sort(waits)
	for node := range result.depths {
		result.depths[node] /= float64(len(waits))
	}
	result.busy = float64(busy) / float64(to-from) / float64(s.servers)
	result.wait = float64(waits[len(waits)*99/100]) * float64(served) / float64(busy)
	return result
}

var smallRead = readKind(8000)

func about(d time.Duration, random *rand.Rand) time.Duration {
	return time.Duration(float64(d) * (0.9 + 0.2*random.Float64()))
}

func TestDepthFillsANASThatHasNoQueue(t *testing.T) {
	const ms, changeAt = time.Millisecond, 2 * time.Second
	names := kind{op: OpStat}
	for name, next := range map[string]func(time.Duration, *rand.Rand) (kind, time.Duration, time.Duration){
		"distant": func(_ time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
			return smallRead, about(80*ms, random), 0
		},
		"with answers from the client's cache": func(_ time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
			switch random.IntN(8) {
			case 0:
				return names, 0, 20 * time.Microsecond
			case 1:
				return names, time.Duration(1+random.IntN(2)) * 10 * ms, 0
			}
			return smallRead, about(40*ms, random), 0
		},
		"after a run of hits in the server's cache": func(since time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
			if since < changeAt {
				return smallRead, about(10*ms, random), 0
			}
			return smallRead, about(60*ms, random), 0
		},
		"with small files and then a mix of sizes": func(since time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
			size := 2000
			if since > changeAt {
				size <<= random.IntN(11)
			}
			return readKind(size), about(20*ms+time.Duration(size)*100, random), 0
		},
		"with very uneven answers": func(_ time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
			return smallRead, ms + time.Duration(random.ExpFloat64()*float64(40*ms)), 0
		},
		"once this node's CPUs are busy": func(since time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
			if since < changeAt {
				return smallRead, about(20*ms, random), 0
			}
			return smallRead, about(20*ms, random), time.Duration(random.ExpFloat64() * float64(40*ms))
		},
	} {
		for seed := range uint64(2) {
			got := simulation{nodes: 1, next: next}.run(seed, 14*time.Second, 16*time.Second)
			if got.depths[0] < 0.8*MaxDepth {
				t.Errorf("%s, seed %d: a mean depth of %.0f", name, seed, got.depths[0])
			}
		}
	}
}

func TestDepthRisesWithinTenRoundTrips(t *testing.T) {
	const latency = 80 * time.Millisecond
	got := simulation{nodes: 1, next: func(_ time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
		return smallRead, about(latency, random), 0
	}}.run(1, 9*latency, 10*latency)
	if got.depths[0] < 0.9*MaxDepth {
		t.Errorf("a depth of %.0f", got.depths[0])
	}
}

func TestDepthLeavesOnlyAShortQueueAtASaturatedNAS(t *testing.T) {
	steady := func(_ time.Duration, random *rand.Rand) (kind, time.Duration, time.Duration) {
		return smallRead, about(40*time.Millisecond, random), 0
	}
	for name, c := range map[string]struct {
		simulation
		from time.Duration
	}{
		"one node":                  {simulation{servers: 32, nodes: 1, next: steady}, 0},
		"eight nodes at once":       {simulation{servers: 32, nodes: 8, next: steady}, 0},
		"eight nodes, one by one":   {simulation{servers: 32, nodes: 8, stagger: time.Second, next: steady}, 40 * time.Second},
		"many, in quick succession": {simulation{servers: 128, nodes: 32, stagger: 100 * time.Millisecond, next: steady}, 40 * time.Second},
	} {
		for seed := range uint64(6) {
			got := c.run(seed, c.from, c.from+15*time.Second)
			least, most := slices.Min(got.depths), slices.Max(got.depths)
			if got.busy < 0.92 || got.wait > 2 || most > 6*least {
				t.Errorf("%s, seed %d: the NAS is %.2f busy, others wait %.1f service times, and depths range from %.1f to %.1f", name, seed, got.busy, got.wait, least, most)
			}
		}
	}
}

func TestDepthFallsOnFailuresAndAfterIdling(t *testing.T) {
	now := time.Unix(1_700_000_000, 0)
	d := newDepth()
	d.begin(now, 0)
	d.slots = MaxDepth
	for range MaxDepth {
		d.record(answer{kind: smallRead, at: now, failed: true})
	}
	d.begin(now.Add(idleRestart), 0)
	if d.limit() != MaxDepth/2 {
		t.Errorf("a depth of %d after a round of failures", d.limit())
	}
	d.begin(now.Add(3*idleRestart), 0)
	if d.limit() != minDepth {
		t.Errorf("a depth of %d after idling", d.limit())
	}
}

func TestRequestsThatHangDoNotKeepALullGoing(t *testing.T) {
	const hung, latency = 40, 10 * time.Millisecond
	d, now := newDepth(), time.Unix(1_700_000_000, 0)
	d.slots = hung
	var cut int
	const answers = 1000
	for range answers {
		now = now.Add(latency)
		d.record(answer{kind: smallRead, at: now, latency: latency, inflight: max(d.limit(), hung+1) + MaxDepth/2})
		if d.lull.cutting() {
			cut++
		}
	}
	if cut == 0 || cut > answers/2 {
		t.Errorf("the depth was cut for %d of %d answers", cut, answers)
	}
}
