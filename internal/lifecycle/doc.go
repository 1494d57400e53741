// Package lifecycle owns what a path means: which generation each name leads
// to, the state of each generation, and what holds it.
//
//	             Bind, Switch            Switch, Retire
//	Candidate ─────────────────▶ Current ───────────────▶ Retired
//	    │                           ▲                        ▲
//	    │             Dormant ──────┘ Bind                   │
//	    └───────────────┴──────────── Retire ────────────────┘
//
// Bind, Switch and Retire are the only changes, and each checks the holds
// itself, so no caller can take a path from a job by forgetting a check.
// Decide says which change a request needs.
//
// The package does no I/O and has no lock. Its caller serialises all calls on a Table.
package lifecycle
