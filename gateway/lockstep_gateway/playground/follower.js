// Keeps the end of a growing text in view, unless the reader has scrolled up.

const SLACK_PIXELS = 4;

export class Follower {
  #scroller;
  #jumpButton;
  #following = true;
  #lastTop = 0;

  constructor(scroller, content, jumpButton) {
    this.#scroller = scroller;
    this.#jumpButton = jumpButton;
    jumpButton.addEventListener("click", () => {
      scroller.focus();
      this.follow();
    });
    scroller.addEventListener("scroll", () => {
      // The text may have grown since our own last scroll, so only a move up is the reader's.
      if (this.#isAtEnd) this.#following = true;
      else if (scroller.scrollTop < this.#lastTop) this.#following = false;
      this.#settle();
    });
    const observer = new ResizeObserver(() => (this.#following ? this.follow() : this.#settle()));
    observer.observe(scroller);
    observer.observe(content);
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#settle();
  }

  pause() {
    this.#following = false;
  }

  // An element that the reader has scrolled away from is left where it is.
  revealRestOf(element) {
    const [box, view] = [element, this.#scroller].map((it) => it.getBoundingClientRect());
    if (box.top < view.bottom && box.bottom > view.top) element.scrollIntoView({ block: "nearest" });
  }

  get #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight <= SLACK_PIXELS;
  }

  #settle() {
    this.#lastTop = this.#scroller.scrollTop;
    this.#jumpButton.hidden = this.#following || this.#isAtEnd;
  }
}
