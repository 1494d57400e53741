package catalog

// carrier says who has a request in hand. A sweep resumes only one that nobody has.
type carrier struct {
	// clients counts the calls of Stage that are in progress for it.
	clients int
	// resumed says that a sweep carries it out.
	resumed bool
	// inTransit counts its entries that are on their way from a lost generation to its successor.
	inTransit int
}

// carriers has, by ID, the requests that somebody has in hand.
type carriers map[string]carrier

func (cs carriers) hasClient(request string) bool { return cs[request].clients > 0 }

func (cs carriers) inHand(request string) bool { return cs[request] != carrier{} }

func (cs carriers) edit(request string, change func(*carrier)) {
	c := cs[request]
	change(&c)
	cs[request] = c
	if !cs.inHand(request) {
		delete(cs, request)
	}
}
